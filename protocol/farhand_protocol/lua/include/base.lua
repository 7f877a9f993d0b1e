-- Redis's clock, and small tools that every script needs.

local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- At maxmemory Redis checks only a script's first write, and never refuses a DEL.
local has_written
local function ignore_memory_limit()
  has_written = has_written or call('DEL', KEY.job)
end

local function read_hash(key)
  local flat = call('HGETALL', key)
  if #flat == 0 then return nil end
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function write_hash(key, fields)
  local flat, count = {}, 0
  for name, value in pairs(fields) do
    flat[count + 1], flat[count + 2], count = name, value, count + 2
  end
  call('HSET', key, unpack(flat))
end

-- The present in the one format that RQ parses. Redis's Lua has no os.date.
local rq_date
local function rq_now()
  if rq_date then return rq_date end
  local floor = math.floor
  local second = clock[1] % 86400
  -- Count from 1 March 2000, so that a leap day is the last day of its year.
  local day = floor(clock[1] / 86400) - 11017
  local century = floor((4 * day + 3) / 146097)
  day = day - floor(146097 * century / 4)
  local year = floor((4 * day + 3) / 1461)
  day = day - floor(1461 * year / 4)
  local month = floor((5 * day + 2) / 153)
  day = day - floor((153 * month + 2) / 5)
  rq_date = string.format('%04d-%02d-%02dT%02d:%02d:%02d.%06dZ',
    2000 + 100 * century + year + floor(month / 10), (month + 2) % 12 + 1, day + 1,
    floor(second / 3600), floor(second / 60) % 60, second % 60, tonumber(clock[2]))
  return rq_date
end
