-- The ways into a queue: at once, or when a timer is due.

-- The scheduler looks at the timers at least this often.
local LOOKS_EVERY = 1000

function Queue.set_timer(job, field, at)
  Job.save(job, {[field] = at})
  call('ZADD', KEY.timers, at, job.id)
  if at - now <= LOOKS_EVERY then Changes.wake_scheduler() end
end

function Queue.clear_timer(job)
  if job.due_at or job.expires_at then
    Job.unset(job, 'due_at', 'expires_at')
    call('ZREM', KEY.timers, job.id)
  end
end

-- Saves `fields` too. By itself, it is for a job that RQ's tools have put in its entry lane.
function Queue.note_queued(job, fields)
  Queue.clear_timer(job)
  Job.set_state(job, 'queued', fields or {})
  if job.queue_timeout then Queue.set_timer(job, 'expires_at', now + job.queue_timeout) end
end

-- `obstacle` says what it waits for. RQ shows it as deferred.
function Queue.defer(job, obstacle)
  Job.set_state(job, 'waiting', {blocked = obstacle})
  Rq.defer(job)
end

-- A job that needs no slot waits in a list of its disk, or else of its worker. Returns that disk or
-- worker, and the worker's id unless it is silent.
function Queue.slotless_target(job)
  if job.beside then
    local id = call('HGET', KEY.job .. job.beside, 'owner')
    if not id then return nil end
    return call('HGET', KEY.worker .. id, 'disk') or id, not Worker.is_silent(id) and id
  end
  local disk = job.disk or call('HGET', KEY.workspace .. job.workspace, 'disk')
  return disk, Workspace.worker_id({disk = disk})
end

local function send_slotless(job)
  Queue.defer(job, 'workspace')
  Queue.set_timer(job, 'expires_at', now + job.queue_timeout)
  local target, worker_id = Queue.slotless_target(job)
  if not target then return end
  Job.save(job, {sent_to = target})
  call('RPUSH', KEY.slotless .. target, job.id)
  if worker_id then Inbox.poke(worker_id) end
end

-- Who hears of a job in a lane: its workspace's worker, any idle worker, or else the scheduler.
local function announce(job, space)
  space = job.workspace and (space or Workspace.read(job.workspace))
  local worker_id = space and space.state == 'ready' and Workspace.worker_id(space)
  if worker_id then return Inbox.make_ready(worker_id, 'direct ' .. job.lane) end
  if job.lane ~= job.queue then return Changes.contest() end
  if not Changes.is_contested() then Inbox.poke_idlest(job.queue) end
end

-- `space` is its workspace, if that is at hand.
function Queue.add(job, at_front, space)
  if job.slotless then return send_slotless(job) end
  if job.due_at then Rq.unschedule(job) end
  if job.held then
    Queue.clear_timer(job)
    return Queue.defer(job, 'held')
  end
  Queue.note_queued(job, Lanes.assign(job, {}))
  Lanes.push(job, at_front or job.front)
  announce(job, space)
end

function Queue.schedule(job, delay)
  Queue.clear_timer(job)
  Job.set_state(job, 'waiting', {})
  Queue.set_timer(job, 'due_at', now + delay)
  Rq.schedule(job)
end

-- Takes a job that is not running out of whatever it waits in.
function Queue.withdraw(job)
  if job.state == 'queued' then Lanes.remove(job) end
  Rq.unschedule(job)
  Rq.undefer(job)
  Queue.clear_timer(job)
end
