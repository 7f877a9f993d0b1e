-- The one way in which an attempt starts, the one in which it ends, and the step to the next.

local LAST_NUMBER = '9999999999999'

-- `space` is the job's workspace.
function Attempt.start(job, worker, space)
  Queue.clear_timer(job)
  Job.set_state(job, 'running', {owner = worker.id, worker = worker.name, host = worker.host,
    workdir = worker.workdir, claim = worker.claim, started_at = NOW,
    workspace_id = space and space.id or nil})
  if job.limits then Limits.take(job) end
  -- From this the scheduler counts what each user has running, and `workers` what is in use.
  call('HSET', KEY.owned .. worker.id, job.id, (job.session and 'turn\n\n'
    or (job.hosts and 'host\n' or 'job\n') .. (job.needs or '') .. '\n')
    .. (job.workspace or '') .. '\n' .. Lanes.owner_of(job))
  Rq.start(job)
  Job.add_entry(job, '0', '{"type":"started","worker":' .. cjson.encode(worker.name) .. '}')
  Job.announce(job)
end

-- Takes the job from its worker, or out of whatever it waits in.
function Attempt.detach(job, has_run)
  if job.owner then
    call('HDEL', KEY.owned .. job.owner, job.id)
    Changes.note('worker', job.owner)
    Rq.end_execution(job)
    if job.workspace then Workspace.note_use(job, has_run) end
    if job.limits then Limits.give_back(job.id, job.limits) end
    Job.unset(job, 'owner', 'claim', 'starved', 'lane', 'execution')
  else
    Queue.withdraw(job)
  end
  if job.blocked then Admission.unblock(job) end
end

-- A stream reserves 4 KB for entries to come. A copy does not.
local function compact_events(job)
  if (job.stdout or 0) + (job.stderr or 0) < 4096 and tonumber(job.attempt) == 1 then
    call('COPY', KEY.events .. job.id, KEY.events, 'REPLACE')
    call('RENAME', KEY.events, KEY.events .. job.id)
  end
end

local function discard_input(job)
  if not (job.input_written or job.input_closed) then return end
  Job.add_size(job, (job.input_read or 0) - (job.input_written or 0))
  Job.unset(job, 'input_written', 'input_read', 'input_closed')
  call('DEL', KEY.input .. job.id)
end

function Attempt.begin_next(job, state)
  Archives.release(job.files)
  Archives.discard_kept(job)
  if job.files then call('ZREM', KEY.unfetched, job.id) end
  Job.unset(job, 'reason', 'message', 'exit_code', 'signal', 'leftovers', 'unconfirmed', 'worker',
    'started_at', 'finished_at', 'kill', 'kill_grace', 'number', 'stdout', 'stderr', 'truncated',
    'tail_limit', 'resumed_at', 'probe', 'activity', 'notices',
    'files', 'collected', 'not_before', 'host', 'workdir', 'cpu_seconds', 'max_rss', 'avoid',
    'restored', 'fetched', 'uncollected', 'kept', 'kept_on', 'kept_as')
  if call('EXISTS', KEY.tail .. job.id) == 1 then
    call('RENAME', KEY.tail .. job.id, Job.earlier_tail(job, job.attempt))
    Job.save(job, {oldest_tail = job.oldest_tail or job.attempt})
  end
  call('DEL', KEY.beats .. job.id)
  call('ZREM', KEY.ended, job.id)
  Rq.reopen(job)
  Job.set_state(job, state, {attempt = job.attempt + 1})
end

local function deserves_retry(job, outcome)
  return job.owner ~= nil and Job.retries_left(job) > 0 and not (job.kill or outcome.unconfirmed)
    and RULE.RETRIED[outcome.state] and not RULE.NEVER_RETRIED[outcome.reason]
end

-- The last few that have tried it, as `read_demand` in store/facts.py reads them.
local function workers_to_avoid(job, outcome)
  if not job.owner or job.workspace or call('ZCARD', KEY.leases) < 2 then return nil end
  local earlier = (job.avoid or ''):sub(-500):match(' .*') or ''
  if (earlier .. ' '):find(' ' .. job.owner .. ' ', 1, true) then earlier = '' end
  local lacks = RULE.LACKS_SOMETHING[tostring(outcome.exit_code)]
    or RULE.LACKS_SOMETHING[outcome.reason]
  return (lacks and '!' or '') .. earlier .. ' ' .. job.owner
end

local function backoff(job)
  local longest = math.min(RULE.FIRST_BACKOFF * 2 ^ (job.retried - 1), RULE.LONGEST_BACKOFF)
  return math.floor(longest * (1 + math.random()) / 2)
end

-- An attempt's record has `files` from the start of their upload. They stay only if it completed.
local function settle_files(job, outcome)
  local archive = outcome.upload and Archives.of_upload(outcome.upload)
  if job.files and job.files ~= archive then
    Archives.release(job.files)
    Job.unset(job, 'files')
  end
  if not archive or job.files then return end
  if Archives.use(archive) then return Job.save(job, {files = archive}) end
  outcome.collected, outcome.uncollected = nil, 1
  outcome.message = 'Redis lost the files that it had collected'
  if outcome.state == 'succeeded' then
    outcome.state, outcome.reason = 'failed', 'collect_failed'
  end
end

local function add_last_entry(job, outcome, is_final)
  Job.add_entry(job, LAST_NUMBER, cjson.encode({type = 'finished', final = is_final,
    stdout = tonumber(job.stdout or 0), stderr = tonumber(job.stderr or 0), state = outcome.state,
    reason = outcome.reason, message = outcome.message, exit_code = outcome.exit_code,
    signal = outcome.signal, leftovers = outcome.leftovers, unconfirmed = outcome.unconfirmed}))
end

-- `outcome` has a state, and may have a reason, message, exit_code, signal and leftovers.
-- It is `unconfirmed` if the attempt's processes may still be running.
-- `output` is all of its stdout and then its stderr, if that is at hand.
-- It `has_run` if its worker reports it.
function Attempt.finish(job, outcome, output, has_run)
  if job.kill and (outcome.state == 'lost' or outcome.state == 'killed') then
    outcome.state, outcome.reason = 'killed', job.kill
  end
  -- A turn that found its process gone has not begun, and goes back to the front of its line.
  local rejoins = outcome.reason == 'session_gone' and not job.kill
  if outcome.reason == 'session_gone' and job.kill then
    outcome = {state = 'killed', reason = job.kill}
  end
  settle_files(job, outcome)
  local retry = rejoins or deserves_retry(job, outcome)
  local avoid = retry and workers_to_avoid(job, outcome)
  Attempt.detach(job, has_run)
  discard_input(job)

  local upload = outcome.upload
  outcome.upload = nil
  add_last_entry(job, outcome, not retry)

  if rejoins then
    Line.leave(job, outcome.reason)
    Job.unset(job, 'fresh')
    Attempt.begin_next(job, 'waiting')
    Line.join(job)
  elseif retry then
    Archives.discard_kept(outcome)
    Job.save(job, {retried = (job.retried or 0) + 1})
    Attempt.begin_next(job, 'waiting')
    if avoid then Job.save(job, {avoid = avoid}) end
    Queue.schedule(job, backoff(job))
  else
    compact_events(job)
    Output.move_later(job)
    Job.leave_scope(job)
    if outcome.probe then Job.add_size(job, #outcome.probe) end
    outcome.finished_at = NOW
    Job.set_state(job, outcome.state, outcome)
    call('ZADD', KEY.ended, NOW, job.id)
    Rq.finish(job)
    if job.batch_limit then Admission.leave_batch(job) end
    Admission.review(job.id)
    Admission.review(Admission.batch_of(job))
    if job.session or job.hosts then Line.leave(job, outcome.reason) end
  end
  if upload then Archives.end_upload(upload) end
  -- With this a waiter needs no further round trip.
  local report = not retry and job.command
    and cjson.encode(job) .. (output and '\n' .. output or '')
  Job.announce(job, true, report)
end

-- Puts a job that a broken worker could not start back in its queue. It uses none of its retries.
function Attempt.hand_back(job, outcome)
  -- A stream's ids cannot go back, so only a first attempt with no output keeps its number.
  local keeps_number = tonumber(job.attempt) == 1 and not job.number
  if job.kill or job.session or job.hosts or job.slotless or job.stdin and not keeps_number then
    outcome.state, outcome.reason = job.kill and 'killed' or 'failed', 'worker_error'
    return Attempt.finish(job, outcome)
  end
  Attempt.detach(job)
  if keeps_number then
    call('DEL', KEY.events .. job.id)
    Job.unset(job, 'worker', 'host', 'workdir', 'started_at')
  else
    add_last_entry(job, outcome, false)
    Attempt.begin_next(job, 'queued')
  end
  Queue.add(job, true)
  Job.announce(job)
end

-- Ends a job wherever it is.
-- `grace` is in seconds; nil leaves it to the job. Of several kills the shortest grace counts.
function Attempt.kill(job, reason, grace, signal)
  if job.owner then return Inbox.order_kill(job, reason, grace) end
  local message = reason == 'scope_expired' and job.blocked == 'reserved'
    and 'its `map` vanished before it had queued the whole batch' or nil
  Attempt.finish(job, {state = 'killed', reason = reason, signal = signal, message = message})
end
