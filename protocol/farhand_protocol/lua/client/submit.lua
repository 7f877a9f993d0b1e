-- Puts a job on its queue and wakes a worker.
-- In:  id, RQ's `data`, description, the record as JSON, a delay in ms, a hold as JSON or ''.
--      For a turn, also its session's set-up as JSON, and the `data` of its process or ''.
-- Out: {'accepted', id}; {'invalid', what is wrong};
--      {'conflict', id} if the idempotency key belongs to a different job;
--      {'full', the limit in bytes}; {'orphan', a parent that does not exist}; {'no_tree', ''};
--      {'unfetched', the budget} if it collects; {'files_gone', a parent}; {'disk_away', ''};
--      {'no_limit', a limit that was never set}; or for a turn {'busy', the turn ahead},
--      {'undefined', ''}, {'dialect', the session's}, {'other_setup', ''}, {'elsewhere', ''} or
--      {'sandboxed', ''}; or in a workspace {'other_queue', its queue},
--      {'no_workspace', its name} or {'workspace_away', its worker}; or for one beside
--      another {'not_running', its state} or {'silent_neighbour', worker}.
local Admission = require 'scheduling/admission'
local Archives = require 'storage/archives'
local Batches = require 'job/batches'
local Budget = require 'storage/budget'
local Gone = require 'job/gone'
local Job = require 'job/record'
local Limits = require 'scheduling/limits'
local Line = require 'sessions/line'
local Load = require 'job/load'
local Output = require 'storage/output'
local Queue = require 'scheduling/queue'
local Rq = require 'job/rq'
local Slotless = require 'scheduling/slotless'
local Submission = require 'job/submission'
local Turns = require 'sessions/turns'
local Workspace = require 'workspaces/record'

local given, problem = Submission.read(unpack(ARGV))
if not given then return {'invalid', problem} end
local id, data, record, delay = given.id, given.data, given.record, given.delay

local function accept(job)
  if given.hold and not job.gone then Output.set_hold(job, given.hold) end
  return {'accepted', job.id}
end

if call('EXISTS', KEY.job .. id) == 1 then
  local job = not record.reserved and Load.job(id)
  if job and job.blocked == 'reserved' then
    if job.scope ~= record.scope then Job.leave_scope(job) end  -- The reservation had its own.
    Admission.unblock(job)
    Admission.admit(job)
    Load.follow_parents(job, true)
    return accept(job)
  end
  return {'accepted', id}
end

if record.idempotency_key then
  local earlier_id = call('HGET', KEY.idempotency, record.idempotency_key)
  local earlier = earlier_id and (Load.job(earlier_id) or Gone.read(earlier_id))
  if earlier then
    if earlier.fingerprint ~= record.fingerprint then return {'conflict', earlier.id} end
    return accept(earlier)
  end
end

local most = Budget.refuses_submits()
if most then return {'full', most} end
most = record.collects and Budget.refuses_files(0.9, 0)
if most then return {'unfetched', most} end

local parents = Admission.parents_of(record)
for _, parent in ipairs(parents) do
  if not Admission.parent_exists(parent) then return {'orphan', parent} end
end
for _, parent in ipairs(record.files_of and cjson.decode(record.files_of) or {}) do
  if not Rq.exists(parent) then return {'files_gone', parent} end
end
if record.disk and not Workspace.worker_id(record) then return {'disk_away', ''} end
local refusal = record.session and Turns.refuse(record, given.setup, given.process)
if refusal then return refusal end
for name, units in pairs(given.limits) do
  if units == cjson.null and call('HEXISTS', KEY.limits, name) == 0 then
    return {'no_limit', name}
  end
end
refusal = record.beside and Slotless.join(record)
if refusal then return refusal end
if record.session and not record.workspace and (given.process == '' or given.setup.if_new) then
  record.workspace = call('HGET', KEY.session .. record.session, 'workspace') or nil
end
refusal = record.workspace and Workspace.refuse(record)
if refusal then return refusal end
if record.tree and not Archives.use(record.tree) then return {'no_tree', ''} end
if record.upload then Archives.end_upload(record.upload) end
local is_reserved = record.reserved
record.upload, record.reserved = nil, nil

-- A long batch's later jobs must not undo a `limit set` that came meanwhile.
for name, units in pairs((is_reserved or (record.shard or 1) == 1) and given.limits or {}) do
  if units ~= cjson.null then Limits.set(name, units) end
end
if record.workspace then Workspace.join(record, id) end
if record.session then Turns.note_setup(id, record, given.setup, given.process) end

if record.idempotency_key then call('HSET', KEY.idempotency, record.idempotency_key, id) end
if delay > 0 then record.not_before = now + delay end
local job = Job.create(id, record.session and 'waiting' or 'queued', record, #data)
local must_wait = #parents > 0 or delay > 0 or is_reserved or job.session or job.slotless
Rq.create(job, data, given.description, not (must_wait or job.batch_limit))
if job.scope then
  call('ZADD', KEY.scope .. job.scope, job.sequence, id)
  call('ZADD', KEY.scopes, now + job.scope_lease, job.scope)
end
if #parents > 0 then Rq.set_parents(job, parents) end
for _, parent in ipairs(parents) do
  if Batches.is_batch(parent) then Batches.await(parent) end
end
if job.session then
  Line.join(job)
elseif is_reserved then
  for _, parent in ipairs(parents) do call('SADD', Rq.dependents_key(parent), id) end
  Queue.defer(job, 'reserved')
else
  Admission.admit(job)
end
Load.follow_parents(job, true)
Budget.make_room()
return accept(job)
