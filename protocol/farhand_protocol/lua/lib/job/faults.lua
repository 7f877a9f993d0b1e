-- Keeps what goes wrong with one job from stopping a script that serves many.

-- Errors that say something of Redis or of our rights, and so would hit every job alike.
local OF_THE_SERVER = {'OOM ', 'READONLY ', 'MISCONF ', 'NOREPLICAS ', 'NOPERM ', 'ACL ',
  'user executing the script', 'Unknown Redis command', 'Unknown command'}

-- Returns the error's message if `work` fails, else nil and its result.
function Faults.try(work, ...)
  local worked, result = pcall(work, ...)
  if worked then return nil, result end
  local message = type(result) == 'table' and result.err or tostring(result)
  for _, sign in ipairs(OF_THE_SERVER) do
    if message:find(sign, 1, true) then error(result, 0) end
  end
  return message
end

local function set_aside(id, problem)
  local types = {[KEY.job .. id] = 'hash', [KEY.holds .. id] = 'hash', [KEY.turn .. id] = 'hash',
    [KEY.requests .. id] = 'hash', [KEY.tail .. id] = 'list', [KEY.beats .. id] = 'list',
    [KEY.events .. id] = 'stream', [KEY.input .. id] = 'stream'}
  local names = redis.pcall('HMGET', KEY.job .. id, 'workspace', 'session', 'hosts')
  types[KEY.workspace .. (names[1] or '')] = 'hash'
  types[KEY.session .. (names[2] or names[3] or '')] = 'hash'
  for key, wanted in pairs(Rq.add_key_types(types, id)) do
    if call('TYPE', key).ok ~= wanted then call('DEL', key) end
  end
  if call('EXISTS', KEY.job .. id) == 0 and not Rq.exists(id) then return end
  Repair.set_aside(id, 'a script failed on it with ' .. Repair.quote(problem, 200))
  local job = Job.read(id)
  if not Job.UNFINISHED[job.state] then return end
  Limits.give_back(id)
  Attempt.finish(job, {state = 'failed', reason = 'bad_record', unconfirmed = job.owner and 1,
    message = 'its record cannot be used: ' .. job.set_aside})
end

-- Returns the result of `work`. If that fails, the job is set aside, and it returns nil and true.
function Faults.contain(id, work, ...)
  local problem, result = Faults.try(work, ...)
  if problem then Faults.try(set_aside, id, problem) end
  return result, problem ~= nil
end

-- As `contain`, but after a failure it tries once more on the repaired record.
function Faults.insist(id, work, ...)
  local result, has_failed = Faults.contain(id, work, ...)
  if has_failed then return (Faults.contain(id, work, ...)) end
  return result
end
