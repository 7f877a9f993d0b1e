-- Reads a job, after catching up with its timer and what RQ's tools have done.

local STATE_FOR_RQ = {
  queued = 'queued', created = 'waiting', scheduled = 'waiting', deferred = 'waiting',
  ready_to_enqueue = 'waiting', rate_limited = 'waiting',
}

-- Gives a record to a job that plain RQ enqueued, or whose record was evicted.
local function adopt(id, lane, status)
  call('DEL', KEY.events .. id, KEY.tail .. id, KEY.beats .. id, KEY.moved .. id)
  local queue, route = lane:gsub('[@+]~lane=%w+$', ''):match('^([^@]*)@?(.*)$')
  local retries, size, due_at = Rq.describe(id, lane)
  local fields = {queue = queue, route = route ~= '' and route or nil, adopted = 1,
    blocked = status == 'deferred' and 'parents' or nil, retries = retries}
  local job = Job.create(id, fields, size + 4096)
  Job.set_state(job, STATE_FOR_RQ[status] or 'waiting', {})
  -- With a colon, an id's keys could be another job's.
  if #id > 1024 or id:find('[%c%z:]') then error('its id is not letters, digits, _ and -', 0) end
  if status == 'scheduled' and due_at then Queue.set_timer(job, 'due_at', due_at) end
  return job
end

local function follow_rq(job, status)
  local state = STATE_FOR_RQ[status]
  if not Job.UNFINISHED[job.state] then
    if state then
      Job.unset(job, 'retried')
      Attempt.begin_next(job, state)
      if state == 'queued' then Queue.note_queued(job) end
    end
  elseif status == 'canceled' then
    if not job.kill then Attempt.kill(job, 'canceled') end
  elseif not job.owner and state ~= job.state then
    Admission.unblock(job)
    if state == 'queued' then return Queue.note_queued(job) end
    if state then return Job.set_state(job, state, {}) end
    Attempt.finish(job, {state = 'lost', reason = 'record_lost',
      message = 'a plain RQ worker took the job, or Redis evicted its record'})
  end
end

local function obey_timer(job)
  if job.due_at and job.state == 'waiting' and tonumber(job.due_at) <= now then
    Queue.add(job)
  elseif job.expires_at and tonumber(job.expires_at) <= now then
    local cause = job.session and 'its session was not free' or 'no worker took it'
    if job.session then
      local obstacle, in_words = Line.obstacle(job)
      if obstacle then
        call('HSET', KEY.turn .. job.id, 'answer', cjson.encode({obstacle = obstacle}))
        cause = in_words
      end
    end
    Attempt.finish(job, {state = 'timed_out', reason = 'queue_timeout',
      message = string.format('%s within %gs', cause, job.queue_timeout / 1000)})
  end
end

local function catch_up(id)
  local job = Job.read(id)
  local status, lane = Rq.locate(id)
  if not status then
    if job then Removal.forget(job, 'deleted') end
    return nil
  end
  job = job or adopt(id, lane, status)
  follow_rq(job, status)
  if job.set_aside and Job.UNFINISHED[job.state] then error(job.set_aside, 0) end
  obey_timer(job)
  return job
end

-- Returns nil for a job that does not exist, or is not Farhand's.
function Load.job(id)
  return Faults.insist(id, catch_up, id)
end

-- Returns the time until the next timer is due, or nil without one.
function Load.due_jobs()
  for _ = 1, 50 do
    local id, at = unpack(call('ZRANGE', KEY.timers, '0', '0', 'WITHSCORES'))
    if not id or tonumber(at) > now then return id and at - now end
    call('ZREM', KEY.timers, id)
    Load.job(id)
  end
  return 0
end
