-- The one way in which an attempt starts, the one in which it ends, and the step to the next.
local Admission = require 'scheduling/admission'
local Archives = require 'storage/archives'
local Inbox = require 'workers/inbox'
local Job = require 'job/record'
local Limits = require 'scheduling/limits'
local Line = require 'sessions/line'
local Queue = require 'scheduling/queue'
local Rq = require 'job/rq'
local Shares = require 'scheduling/shares'
local Workspace = require 'workspaces/record'

local Attempt = {}

local LAST_NUMBER = '9999999999999'
local RETRIED = {failed = true, timed_out = true, lost = true}
local NEVER_RETRIED = {bad_spec = true, bad_record = true, bad_workspace = true,
  collect_failed = true}
local LACKS_SOMETHING = {not_found = true, cannot_execute = true, bad_cwd = true,
  [126] = true, [127] = true}
local FIRST_BACKOFF = 1000
Attempt.LONGEST_BACKOFF = 60000

function Attempt.start(job, worker, claim_number)
  if job.due_at or job.expires_at then Queue.clear_timer(job) end
  Job.set_state(job, 'running', {owner = worker.id, worker = worker.name, host = worker.host,
    workdir = worker.workdir, claim = claim_number, started_at = now})
  if job.limits then Limits.take(job, worker) end
  if not (job.session or job.hosts) then Shares.count_start(job) end
  call_later('SADD', KEY.owned .. worker.id, job.id)
  Rq.start(job)
  Job.add_entry(job, 0, cjson.encode({type = 'started', worker = worker.name}))
  Job.announce(job)
end

-- Takes the job from its worker, or out of whatever it waits in.
function Attempt.detach(job)
  if job.owner then
    call_later('SREM', KEY.owned .. job.owner, job.id)
    Rq.end_execution(job)
    if job.workspace then Workspace.note_unsaved(job.workspace) end
    if job.limits then Limits.give_back(job) end
    if not (job.session or job.hosts) then Shares.count_end(job) end
    Job.unset(job, 'owner', 'claim', 'starved')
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
  return job.owner ~= nil and Job.retries_left(job) > 0 and not job.kill and RETRIED[outcome.state]
    and not NEVER_RETRIED[outcome.reason] and not outcome.unconfirmed
end

-- The last few that have tried it, as rules/retry_elsewhere.lua reads them.
local function workers_to_avoid(job, outcome)
  if not job.owner or job.workspace or call('ZCARD', KEY.leases) < 2 then return nil end
  local earlier = (job.avoid or ''):sub(-500):match(' .*') or ''
  if (earlier .. ' '):find(' ' .. job.owner .. ' ', 1, true) then earlier = '' end
  local lacks = LACKS_SOMETHING[outcome.reason] or LACKS_SOMETHING[outcome.exit_code]
  return (lacks and '!' or '') .. earlier .. ' ' .. job.owner
end

-- From half to all of a time that doubles. Older servers seed math.random alike for every script.
local function backoff(job)
  local jitter = tonumber(redis.sha1hex(job.id .. job.attempt):sub(1, 4), 16) / 65535
  local longest = math.min(FIRST_BACKOFF * 2 ^ (job.retried - 1), Attempt.LONGEST_BACKOFF)
  return math.floor(longest * (1 + jitter) / 2)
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

-- `outcome` has a state, and may have a reason, message, exit_code, signal and leftovers.
-- It is `unconfirmed` if the attempt's processes may still be running.
-- `output` is all of its stdout and then its stderr, if that is at hand.
-- Returns whether the job has ended and a reader may still hold it.
function Attempt.finish(job, outcome, output)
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
  Attempt.detach(job)
  discard_input(job)

  local entry = {type = 'finished', final = not retry,
    stdout = tonumber(job.stdout or 0), stderr = tonumber(job.stderr or 0)}
  for name, value in pairs(outcome) do entry[name] = value end
  local upload = outcome.upload
  entry.probe, entry.upload, entry.collected, outcome.upload = nil, nil, nil, nil
  entry.cpu_seconds, entry.max_rss, entry.uncollected = nil, nil, nil
  entry.kept, entry.kept_on, entry.kept_as = nil, nil, nil
  Job.add_entry(job, LAST_NUMBER, cjson.encode(entry))

  local has_watchers = false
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
    Job.leave_scope(job)
    Job.add_size(job, #(outcome.probe or ''))
    outcome.finished_at = now
    Job.set_state(job, outcome.state, outcome)
    call_later('ZADD', KEY.ended, now, job.id)
    Rq.finish(job)
    if job.batch_limit then Admission.leave_batch(job) end
    has_watchers = call('EXISTS', Rq.dependents_key(job.id), KEY.holds .. job.id) > 0
    if has_watchers then Admission.wake_dependants(job) end
    if job.tags then Admission.note_end_in_batch(job) end
    if job.session or job.hosts then Line.leave(job, outcome.reason) end
  end
  if upload then Archives.end_upload(upload) end
  -- With this a waiter needs no further round trip.
  local report = not retry and job.command
    and cjson.encode(job) .. (output and '\n' .. output or '')
  Job.announce(job, true, report)
  return has_watchers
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
    outcome.type, outcome.final = 'finished', false
    outcome.stdout, outcome.stderr = tonumber(job.stdout or 0), tonumber(job.stderr or 0)
    Job.add_entry(job, LAST_NUMBER, cjson.encode(outcome))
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

return Attempt
