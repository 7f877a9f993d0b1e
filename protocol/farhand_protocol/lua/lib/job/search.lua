-- Finds a job that several indexes share, without reading jobs.

local MOST_LEAPS = 32

-- All are scored by sequence number, so each can leap over the jobs that another lacks. Where their
-- jobs alternate the leaps are short, and Redis's own intersection is quicker.
local function newest_in_all(indexes)
  local bound, agreed = '+inf', 0
  for leap = 0, MOST_LEAPS * #indexes do
    local index = indexes[leap % #indexes + 1]
    local id, score =
      unpack(call('ZREVRANGEBYSCORE', index, bound, '-inf', 'WITHSCORES', 'LIMIT', 0, 1))
    agreed, bound = score == bound and agreed + 1 or 1, score
    if not id or agreed == #indexes then return id end
  end
  return table.remove(call('ZINTER', #indexes, unpack(indexes)))
end

local function newest_in_states(states, ...)
  for _, state in ipairs(states) do
    local id = newest_in_all({KEY.state .. state, ...})
    if id then return id end
  end
end

-- These two take the keys of the indexes. The likeliest job to end last is found first.
function Search.unfinished(...)
  return newest_in_states({'waiting', 'queued', 'paused', 'running'}, ...)
end

function Search.unsuccessful(...)
  return newest_in_states({'failed', 'timed_out', 'killed', 'lost', 'skipped'}, ...)
end
