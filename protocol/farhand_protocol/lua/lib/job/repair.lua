-- Makes a record safe to work with, after a script has failed on it. A field that is wrong moves to
-- `wrong <name>`, and the record gets `set_aside` with the cause. The job then never runs again.

local STATES = ' waiting queued running paused succeeded failed timed_out killed lost skipped '
local NUMBERS = ' attempt sequence size oldest_tail submitted_at retries retried claim priority '
  .. 'queue_timeout batch_limit not_before due_at expires_at started_at resumed_at number stdout '
  .. 'stderr tail_limit notices input_written input_read '
local JSON = ' tags after after_any files_of '

-- For a message: short, and safe on any terminal and in any JSON parser.
function Repair.quote(value, longest)
  return '"' .. tostring(value):sub(1, longest or 40):gsub('[^ -~]', '?') .. '"'
end

-- For `doctor` and the metrics: how often each kind of fault was contained, and the latest.
function Repair.note_contained(kind, message)
  call('HINCRBY', KEY.contained, kind, 1)
  call('HSET', KEY.contained, 'last ' .. kind, NOW .. ' ' .. message)
end

local function is_among(names, name)
  return names:find(' ' .. name .. ' ', 1, true)
end

local function is_wrong(job, name, value)
  if name == 'state' then return not is_among(STATES, value) end
  if name == 'attempt' then return #value > 15 or not value:find('^[1-9]%d*$') end
  if (name == 'batch_limit' or name == 'blocked' and value == 'batch') and not job.batch then
    return true
  end
  if is_among(NUMBERS, name) then return #value > 15 or not value:find('^-?%d+$') end
  return is_among(JSON, name) and not pcall(function()
    for key, each in pairs(cjson.decode(value)) do
      assert(key .. each and (type(key) == 'string') == (name == 'tags'))
    end
  end)
end

function Repair.set_aside(id, cause)
  local key = KEY.job .. id
  local job = read_hash(key) or {}
  for name, value in pairs(job) do
    if is_wrong(job, name, value) then
      cause = name .. ' is ' .. Repair.quote(value)
      call('HSET', key, 'wrong ' .. name, value)
      call('HDEL', key, name)
    end
  end
  for name, value in pairs({state = 'waiting', queue = 'default', attempt = 1, sequence = 1,
      submitted_at = NOW, size = 0}) do
    if call('HSETNX', key, name, value) == 1 and not job[name] then
      cause = name .. ' is missing'
    end
  end
  local state, sequence = unpack(call('HMGET', key, 'state', 'sequence'))
  for each in STATES:gmatch('%S+') do call('ZREM', KEY.state .. each, id) end
  call('ZADD', KEY.state .. state, sequence, id)
  if call('HSETNX', key, 'set_aside', cause) == 1 then
    Repair.note_contained('record', 'job ' .. Repair.quote(id) .. ': ' .. cause)
  end
end
