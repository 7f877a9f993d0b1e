-- The ways into a queue: at once, or when a timer is due.
--#include job
--#include lanes

local function set_timer(job, field, at)
  save(job, {[field] = at})
  call('ZADD', KEY.timers, at, job.id)
end

local function clear_timer(job)
  if job.due_at or job.expires_at then
    unset(job, 'due_at', 'expires_at')
    call('ZREM', KEY.timers, job.id)
  end
end

-- For a job that is in RQ's list already.
local function note_queued(job)
  clear_timer(job)
  if job.state ~= 'queued' then set_state(job, 'queued', {}) end
  if job.queue_timeout then set_timer(job, 'expires_at', now + job.queue_timeout) end
end

local function enqueue(job)
  local queue = rq_queue(job)
  if job.due_at then call('ZREM', RQ.scheduled .. queue, job.id) end
  note_queued(job)
  call('HSET', RQ.job .. job.id, 'status', 'queued', 'enqueued_at', rq_now())
  call(job.front and 'LPUSH' or 'RPUSH', RQ.queue .. queue, job.id)
  open_lane(lane_of(job))
  poke(lane_of(job))
end

-- For a job in the state `waiting`.
local function schedule(job, delay)
  set_timer(job, 'due_at', now + delay)
  call('HSET', RQ.job .. job.id, 'status', 'scheduled')
  call('ZADD', RQ.scheduled .. rq_queue(job), job.due_at / 1000, job.id)
  open_lane(lane_of(job))
  poke(lane_of(job))  -- A claim tells the worker when the next timer is due.
end

-- Takes a job that is not running out of whatever it waits in.
local function withdraw(job)
  local queue = rq_queue(job)
  if job.state == 'queued' then
    -- LREM walks the list, so start from the nearer end.
    local queued = KEY.state .. 'queued'
    local from_back = (call('ZRANK', queued, job.id) or 0) > call('ZCARD', queued) / 2
    call('LREM', RQ.queue .. queue, from_back and -1 or 1, job.id)
  end
  call('ZREM', RQ.scheduled .. queue, job.id)
  call('ZREM', RQ.deferred .. queue, job.id)
  clear_timer(job)
end
