-- How many bytes Farhand's data takes, by its own count, and how many it may take.

local Usage = {}
local total

Usage.DEFAULT_LIMIT = '1073741824'

function Usage.total()
  total = total or tonumber(call('GET', KEY.usage) or 0)
  return total
end

function Usage.add(bytes)
  call_later('INCRBY', KEY.usage, bytes)
  total = total and total + bytes
end

function Usage.subtract(bytes)
  total = call('DECRBY', KEY.usage, bytes)
end

-- The limit that workers were given.
function Usage.limit()
  return recall('HGET', KEY.upkeep, 'most') or Usage.DEFAULT_LIMIT
end

-- That limit, or less if Redis has less room. False until the first upkeep.
function Usage.budget()
  return recall('HGET', KEY.upkeep, 'budget')
end

return Usage
