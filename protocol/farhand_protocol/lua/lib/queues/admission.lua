-- What keeps a job from its queue: first its parents, then its batch's limit, then its delay.
-- Meanwhile RQ shows it as deferred, and RQ's set of its dependencies holds the unmet ones.
-- A parent is a job's id, or a whole batch as `batch=NAME`. store/dependencies.py judges them.

function Admission.parents_of(job)
  local parents = job.after and cjson.decode(job.after) or {}
  for _, id in ipairs(job.after_any and cjson.decode(job.after_any) or {}) do
    table.insert(parents, id)
  end
  return parents
end

-- A job that has gone still exists as a parent for as long as its outcome is remembered.
function Admission.parent_exists(parent)
  if parent:sub(1, 6) ~= 'batch=' then return Rq.exists(parent) or Gone.read(parent) end
  return call('EXISTS', KEY.tag .. parent, KEY.queueing .. parent, KEY.gone_with .. parent) > 0
end

-- The score is the time to the microsecond, so that a reviewer sees if it was marked again.
local function mark(parents)
  local score, scored = NOW .. '.' .. ('00' .. clock[2]):sub(-3), {}
  for i, parent in ipairs(parents) do scored[2 * i - 1], scored[2 * i] = score, parent end
  call('ZADD', KEY.awaited, unpack(scored))
  Changes.note('parents', '')
  Changes.wake_scheduler()
end

-- Has the scheduler look at this parent, if any job waits for it. Returns whether one does.
function Admission.review(parent)
  if not parent or call('EXISTS', Rq.dependents_key(parent)) == 0 then return false end
  mark({parent})
  return true
end

function Admission.batch_of(job)
  local name = job.tags and job.tags:find('"batch"', 1, true) and cjson.decode(job.tags).batch
  return name and 'batch=' .. name
end

function Admission.unblock(job)
  if not job.blocked then return end
  if job.blocked == 'batch' then call('ZREM', KEY.gate .. job.batch, job.id) end
  Rq.undefer(job)
  Job.unset(job, 'blocked')
end

-- `update -j` outweighs the limit that a batch's jobs were submitted with.
function Admission.batch_limit(job)
  local key = job.batch and KEY.batch_limit .. job.batch
  if key and memo[key] == nil then memo[key] = call('GET', key) end
  return tonumber(key and memo[key] or job.batch_limit)
end

local function wait_at_gate(job)
  call('ZADD', KEY.gate .. job.batch, job.sequence, job.id)
  Queue.defer(job, 'batch')
end

function Admission.pass_gate(job)
  Admission.unblock(job)
  local limit, delay = Admission.batch_limit(job), (job.not_before or 0) - now
  if limit then
    if not job.batch_limit then Job.save(job, {batch_limit = limit}) end
    if call('SCARD', KEY.admitted .. job.batch) >= limit then return wait_at_gate(job) end
    call('SADD', KEY.admitted .. job.batch, job.id)
  end
  if delay > 0 then Queue.schedule(job, delay) else Queue.add(job) end
end

-- Lets a few of the jobs of this job's batch through the gate, as far as there is room.
local function open_gate(job)
  for _ = 1, 8 do
    local has_room = call('SCARD', KEY.admitted .. job.batch) < Admission.batch_limit(job)
    local id = has_room and call('ZPOPMIN', KEY.gate .. job.batch)[1]
    if not id then return end
    local next_job = Rq.status(id) == 'deferred' and Job.read(id)
    if next_job then Admission.pass_gate(next_job) end
  end
end

function Admission.leave_batch(job)
  local had_place = job.batch_limit and call('SREM', KEY.admitted .. job.batch, job.id) == 1
  if had_place then open_gate(job) end
end

-- A job that is only queued goes back to the gate, and the oldest there pass if there is room.
function Admission.change_batch_limit(job, limit)
  call('SET', KEY.batch_limit .. job.batch, limit, 'EX', 7 * 86400)
  Job.save(job, {batch_limit = limit})
  if job.state == 'queued' then
    Queue.withdraw(job)
    call('SREM', KEY.admitted .. job.batch, job.id)
    wait_at_gate(job)
  elseif not job.blocked or job.blocked == 'held' then
    call('SADD', KEY.admitted .. job.batch, job.id)
  end
  open_gate(job)
end

-- A reserved job waits until it is submitted again, but its parents must stay meanwhile.
function Admission.admit(job, is_reserved)
  local parents = call('SMEMBERS', Rq.dependencies_key(job.id))
  if not (parents[1] or is_reserved) then return Admission.pass_gate(job) end
  for _, parent in ipairs(parents) do
    call('SADD', Rq.dependents_key(parent), job.id)
    if parent:sub(1, 6) == 'batch=' then
      Rq.create_stand_in(parent)
      call('DEL', KEY.progress .. parent)  -- This job has yet to be told of any failure.
    end
  end
  if parents[1] then mark(parents) end
  Queue.defer(job, is_reserved and 'reserved' or 'parents')
end
