-- The steps of a claim. They follow the worker's list of what is ready, and check that each job
-- may start. What may not goes back to the scheduler.

local PAGE = 32

-- Adds {id, attempt, RQ's `data`, 1 if a reader holds it, 1 if it has retries left, its seat as
-- JSON or '', its workspace as JSON or '', its needs} to the reply.
function Claim.hand_over(worker, job, space)
  worker.reply[#worker.reply + 1] = {job.id, tonumber(job.attempt), Rq.data(job.id),
    call('EXISTS', KEY.holds .. job.id), Job.retries_left(job) > 0 and 1 or 0,
    (job.session or job.hosts) and Turns.describe_seat(job) or '',
    job.workspace and Workspace.describe(job, space or Workspace.read(job.workspace)) or '',
    not job.session and job.needs or ''}
end

-- The scheduler may have missed a change, so it reads again what the job waits for. If that does
-- not help, a spoilt record means one thing to it and another to a claim, and the job is set aside.
function Claim.note_refused_offer(job)
  local count = now - (job.refused_at or 0) < RULE.IN_A_ROW and job.refusals + 1 or 1
  if count > RULE.MOST_REFUSALS then error('each worker that was offered it refused it', 0) end
  Job.save(job, {refusals = count, refused_at = NOW})
  for name in (job.limits or ''):gmatch('[^,]+') do Changes.note('limit', name) end
  if job.workspace then Changes.note('workspace', job.workspace) end
end

local function start(worker, job, space)
  if job.refused_at then Job.unset(job, 'refusals', 'refused_at') end
  space = space or job.workspace and Workspace.read(job.workspace)
  Attempt.start(job, worker, space)
  if job.needs and not job.session then
    worker.free = Worker.left_after(worker, job.needs) or worker.free
  end
  Claim.hand_over(worker, job, space)
end

-- `how` is 'offered', or 'rivalled' if other jobs may have a better right to resources and limits.
local function start_if_it_may(worker, job, lane, how)
  if job.held then return Queue.add(job) end  -- RQ's tools have queued it.
  -- Soon the scope's owner renews it, or the scheduler kills the job.
  if job.scope and tonumber(call('ZSCORE', KEY.scopes, job.scope) or 0) < now then
    return Queue.schedule(job, 1000)
  end
  local space = job.workspace and Workspace.read(job.workspace)
  if not (Worker.serves(worker, job) and Workspace.allows(space, worker))
      or job.priority and not lane:find('~lane=', 1, true)  -- `rq requeue` has put it there.
      or job.needs and (how == 'rivalled' or not Worker.left_after(worker, job.needs))
      or job.limits and (how == 'rivalled' or not Limits.have_room(job.limits)) then
    if how == 'offered' then Claim.note_refused_offer(job) end
    return Lanes.put_back(job)
  end
  start(worker, job, space)
  worker.free_slots = worker.free_slots - 1
end

-- Starts the lane's first job.
local function take_from(worker, lane, how)
  local id = worker.free_slots > 0 and Rq.pop(lane)
  Changes.note('lane', lane)
  memo.data_of = id
  local job = id and Load.job(id)
  if job and job.state == 'queued' then
    Faults.contain(id, start_if_it_may, worker, job, lane, how)
  end
end

local function has_rivals(worker)
  for _, queue in ipairs(worker.queues) do
    if Rq.count_queued(queue) > 0 then return true end
  end
  return memo.is_contested
end

-- Jobs in its workspaces start at once if there are slots for all, and nothing else wants those.
local function take_direct(worker, lanes)
  local how = has_rivals(worker) and 'rivalled'
  local may_start = #lanes <= worker.free_slots
    and not (how and now - worker.full_at < RULE.SLOT_KEPT_FOR)
  for _, lane in ipairs(lanes) do
    if may_start then take_from(worker, lane, how) else Changes.note('lane', lane) end
  end
  if not may_start then Changes.contest() end
end

local function pop_page(worker, list)
  local entries = call('LPOP', list, PAGE) or {}
  if #entries == PAGE then worker.reply[1] = 0 end
  return entries
end

-- The scheduler's entries are `offer LANE` and `seat KEY`. The others are `direct LANE` for a job
-- in one of its workspaces, and `turn KEY` for a session that it hosts. Returns if it had any.
function Claim.take_ready(worker)
  local direct, entries = {}, pop_page(worker, KEY.ready .. worker.id)
  for _, entry in ipairs(entries) do
    local kind, subject = entry:match('^(%a*) ?(.*)$')
    if kind == 'direct' then
      direct[#direct + 1] = subject
    elseif kind == 'offer' then
      take_from(worker, subject, 'offered')
    else
      Turns.take(worker, subject, kind == 'seat', start)
    end
  end
  if direct[1] then take_direct(worker, direct) end
  return entries[1]
end

local function start_slotless(worker, job)
  -- Its workspace may have moved while this worker was away.
  local target = Queue.slotless_target(job)
  if target and target ~= (worker.disk or worker.id) then return Queue.add(job) end
  Admission.unblock(job)
  start(worker, job)
end

function Claim.take_slotless(worker, list)
  for _, id in ipairs(pop_page(worker, list)) do
    local job = Load.job(id)
    if job and job.blocked == 'workspace' then Faults.contain(id, start_slotless, worker, job) end
  end
end

-- Takes its part of the queue's plain lane, and leaves the rest to the other idle workers.
-- Returns true if jobs are left there, which must go before those of its later queues.
function Claim.take_plain(worker, queue, was_idle)
  local count = (was_idle or worker.free_slots > 0) and Rq.count_queued(queue) or 0
  if count == 0 then return end
  local is_shared = count > math.min(worker.free_slots, 1)
  if is_shared and was_idle then call('ZREM', KEY.idle .. queue, worker.id) end
  local idle = is_shared and call('ZCARD', KEY.idle .. queue) or 0
  local part = math.min(math.ceil(count / (1 + idle)), worker.free_slots, PAGE)
  for _ = 1, part do take_from(worker, queue) end
  if part == count then return end
  if idle > 0 then Inbox.poke_idlest(queue) end
  if worker.free_slots > 0 and idle == 0 then worker.reply[1] = 0 end
  return true
end
