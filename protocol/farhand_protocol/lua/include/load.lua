-- Reads a job, after catching up with what RQ's own tools have done to it.
--#include kill
--#include forget

local STATE_FOR_RQ = {
  queued = 'queued', created = 'waiting', scheduled = 'waiting', deferred = 'waiting',
  ready_to_enqueue = 'waiting', rate_limited = 'waiting',
}

-- Gives a record to a job that plain RQ enqueued, or whose record was evicted.
local function adopt(id, origin, status)
  call('DEL', KEY.events .. id, KEY.tail .. id, KEY.beats .. id)
  return create_job(id, STATE_FOR_RQ[status] or 'waiting',
    {queue = origin:sub(#QUEUE_PREFIX + 1), adopted = 1}, call('HSTRLEN', RQ.job .. id, 'data'))
end

local function follow_rq(job, status)
  local state = STATE_FOR_RQ[status]
  if not UNFINISHED[job.state] then
    if state then
      ignore_memory_limit()
      begin_next_attempt(job, state)
    end
  elseif status == 'canceled' then
    if not job.kill then
      ignore_memory_limit()
      kill(job, 'canceled')
    end
  elseif not job.owner and state ~= job.state then
    ignore_memory_limit()
    if state then return set_state(job, state, {}) end
    finish(job, {state = 'lost', reason = 'record_lost',
      message = 'a plain RQ worker took the job, or Redis evicted its record'})
  end
end

-- Returns nil for a job that does not exist, or is not Farhand's.
local function load_job(id)
  local job = read_job(id)
  -- An id that a user typed may name one of RQ's keys that is no hash.
  local fields = redis.pcall('HMGET', RQ.job .. id, 'status', 'origin')
  if fields.err and not fields.err:find('WRONGTYPE') then error(fields) end
  local status, origin = fields[1], fields[2]
  if not (status and origin and origin:sub(1, #QUEUE_PREFIX) == QUEUE_PREFIX) then
    if job then forget(job) end
    return nil
  end
  job = job or adopt(id, origin, status)
  follow_rq(job, status)
  return job
end
