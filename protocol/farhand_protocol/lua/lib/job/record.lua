-- A job's record: Farhand's own fields, beside RQ's hash. In Lua it is a table with an `id`.
local Repair = require 'job/repair'
local Usage = require 'storage/usage'

local Job = {}

Job.UNFINISHED = {waiting = true, queued = true, running = true, paused = true}
-- What a job costs Redis apart from its spec and its output, in bytes.
local JOB_OVERHEAD = 4000

function Job.read(id)
  local job = read_hash(KEY.job .. id)
  if not job then return nil end
  job.id = id
  Repair.record(job)
  return job
end

function Job.save(job, fields)
  write_hash(KEY.job .. job.id, fields)
  for name, value in pairs(fields) do job[name] = value end
end

function Job.unset(job, ...)
  call('HDEL', KEY.job .. job.id, ...)
  for _, name in ipairs({...}) do job[name] = nil end
end

-- Saves `fields` too.
function Job.set_state(job, state, fields)
  if job.state then call_later('ZREM', KEY.state .. job.state, job.id) end
  call_later('ZADD', KEY.state .. state, job.sequence, job.id)
  fields.state = state
  Job.save(job, fields)
end

-- The fence. Whoever fails it may write nothing to the job.
function Job.is_owned(job, worker_id, attempt)
  return job ~= nil and job.owner == worker_id and tonumber(job.attempt) == tonumber(attempt)
end

function Job.retries_left(job)
  return (job.retries or 0) - (job.retried or 0)
end

function Job.free_names(job)
  if job.name then call('ZREM', KEY.name .. job.name, job.id) end
  if job.idempotency_key then call('HDEL', KEY.idempotency, job.idempotency_key) end
end

function Job.index_keys(job)
  local keys = {}
  for key, value in pairs(job.tags and cjson.decode(job.tags) or {}) do
    keys[#keys + 1] = KEY.tag .. key .. '=' .. value
  end
  for _, parent in ipairs(job.files_of and cjson.decode(job.files_of) or {}) do
    keys[#keys + 1] = KEY.needed_by .. parent
  end
  return keys
end

local sequence
local function next_sequence()
  if sequence then call_later('INCRBY', KEY.sequence, 1) end
  sequence = sequence and sequence + 1 or call('INCR', KEY.sequence)
  return sequence
end

function Job.create(id, state, fields, spec_size)
  local job = {id = id, sequence = next_sequence()}
  fields.sequence, fields.attempt, fields.submitted_at = job.sequence, 1, now
  fields.size = JOB_OVERHEAD + spec_size + #(fields.command or '')
  Job.set_state(job, state, fields)
  Usage.add(job.size)
  call_later('ZADD', KEY.ids, 0, id)
  if job.name then call('ZADD', KEY.name .. job.name, job.sequence, id) end
  for _, key in ipairs(Job.index_keys(job)) do call('ZADD', key, job.sequence, id) end
  if job.sequence == 1 then call('SET', KEY.format, FORMAT_VERSION, 'NX') end
  return job
end

function Job.add_size(job, bytes)
  if bytes == 0 then return end
  job.size = call('HINCRBY', KEY.job .. job.id, 'size', bytes)
  Usage.add(bytes)
end

function Job.leave_scope(job)
  if not job.scope then return end
  call('ZREM', KEY.scope .. job.scope, job.id)
  if call('EXISTS', KEY.scope .. job.scope) == 0 then call('ZREM', KEY.scopes, job.scope) end
  Job.unset(job, 'scope', 'scope_lease')
end

function Job.earlier_tail(job, attempt)
  return KEY.tail .. job.id .. ':' .. attempt
end

function Job.add_entry(job, number, header, data)
  -- A stream that refuses the entry may be why the job was set aside, and it must still end.
  local add = job.set_aside and redis.pcall or call
  add('XADD', KEY.events .. job.id, job.attempt .. '-' .. number,
    'time', now, 'event', header, 'data', data or '')
end

function Job.has_followers(job)
  return call('PUBSUB', 'NUMSUB', KEY.news .. job.id)[2] > 0
end

-- Wakes followers, and if the job has `settled` something, waiters too, perhaps with a `report`.
function Job.announce(job, settled, report)
  call('PUBLISH', KEY.news .. job.id, '')
  if settled then call('PUBLISH', KEY.settled .. job.id, report or '') end
end

return Job
