-- The start of the library. Before it, scripts.py defines KEY, RQ, QUEUE_PREFIX and FORMAT_VERSION
-- from keys.py, RULE from scheduling/rules.py, and a table for each module.

-- `now` is in milliseconds, and `NOW` is the same as text, which Redis takes faster than a number.
-- `memo` is for what one call should read only once.
local call, scripts, clock, now, NOW, memo = redis.call, {}, nil, nil, nil, nil

local function read_hash(key, fields)
  local flat = call('HGETALL', key)
  fields = fields or {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return flat[1] and fields
end

local arguments = {}  -- Reused, since growing a table costs more than filling it.
local function write_hash(key, fields)
  local count = 0
  for name, value in pairs(fields) do
    arguments[count + 1], arguments[count + 2], count = name, value, count + 2
  end
  call('HSET', key, unpack(arguments, 1, count))
end

-- Iterates over the names and arguments in a list of: a name, a count, and so many arguments.
local function each_call(list)
  local at = 1
  return function()
    local name, count, own = list[at], tonumber(list[at + 1]) or 0, {}
    for i = 1, count do own[i] = list[at + 1 + i] end
    at = at + 2 + count
    return name, own
  end
end

-- The entry point. It runs one script or a bundle of several, and gives each one's reply or error.
local function main(calls)
  clock, memo = call('TIME'), {}
  NOW = clock[1] .. ('00000' .. clock[2]):sub(-6, -4)
  now = tonumber(NOW)
  local replies = {}
  for name, own in each_call(calls) do
    local worked, reply = pcall(scripts[name], own)
    if not worked and type(reply) ~= 'table' then reply = {err = tostring(reply)} end
    replies[#replies + 1] = reply or false
  end
  Changes.publish()
  return replies
end
