-- A new job: why Redis cannot take it, and else how it is stored. `given` is from submit.lua.

local NONE = {}

local function refuse_beside(record)
  local other = Job.read(record.beside)
  if not (other and other.owner) then return {'not_running', other and other.state or 'gone'} end
  if Worker.is_silent(other.owner) then return {'silent_neighbour', other.worker} end
  record.queue, record.workspace = other.queue, other.workspace
end

-- Without a refusal, `Submission.store` must follow.
function Submission.refuse(record, given)
  local size, budget, most = Usage.total() - given.uncounted, Usage.budget()
  if size > RULE.FULL * most then return {'full', most} end
  if record.collects and size > RULE.CROWDED * budget and not Objects.has_store()
      and (given.uncounted == '0' or call('EXISTS', KEY.unfetched) == 1) then
    return {'unfetched', budget}
  end
  given.parents = (record.after or record.after_any) and Admission.parents_of(record) or NONE
  for _, parent in ipairs(given.parents) do
    if not Admission.parent_exists(parent) then return {'orphan', parent} end
  end
  for _, parent in ipairs(record.files_of and cjson.decode(record.files_of) or NONE) do
    if not Rq.exists(parent) then return {'files_gone', parent} end
  end
  if record.disk and not Workspace.worker_id(record) then return {'disk_away', ''} end
  local refusal = record.session and Turns.refuse(record, given)
    or record.beside and refuse_beside(record)
  if refusal then return refusal end
  for name, units in pairs(record.limit_sizes or NONE) do
    if units == cjson.null and call('HEXISTS', KEY.limits, name) == 0 then
      return {'no_limit', name}
    end
  end
  given.space = record.workspace and Workspace.read(record.workspace)
  refusal = record.workspace and Workspace.refuse(record, given.space)
    or record.context and call('EXISTS', KEY.archive .. record.context) == 0 and {'no_tree', ''}
    or record.source and not Checkpoints.use(record.source) and {'no_source', ''}
    or record.tree and not Archives.use(record.tree) and {'no_tree', ''}
  if record.context and not refusal then Archives.use(record.context) end
  return refusal
end

function Submission.store(id, record, given)
  local parents, is_reserved = given.parents, record.reserved
  -- A long batch's later jobs must not undo a `limit set` that came meanwhile.
  for name, units in pairs((is_reserved or (record.shard or 1) == 1) and record.limit_sizes
      or NONE) do
    if units ~= cjson.null then call('HSET', KEY.limits, name, units) end
    Changes.note('limit', name)
  end
  if record.upload then Archives.end_upload(record.upload) end
  record.upload, record.reserved, record.limit_sizes = nil, nil, nil
  if record.workspace then Workspace.join(record, id, given.space) end
  if record.session then Turns.note_setup(id, record, given) end
  if record.idempotency_key then call('HSET', KEY.idempotency, record.idempotency_key, id) end
  if given.delay > 0 then record.not_before = now + given.delay end

  local job = Job.create(id, record, #given.data)
  local goes_to_lane = not (parents[1] or job.not_before or is_reserved or job.session
    or job.slotless or Admission.batch_limit(job))
  Rq.create(job, given.data, given.description, goes_to_lane)
  if job.scope then
    call('ZADD', KEY.scope .. job.scope, job.sequence, id)
    call('ZADD', KEY.scopes, now + job.scope_lease, job.scope)
  end
  Usage.ask_for_room()
  if goes_to_lane then
    Queue.add(job, false, given.space)
    return job
  end

  Job.set_state(job, 'waiting', {})
  if parents[1] then Rq.set_parents(job, parents) end
  if job.session then Line.join(job, given.session) else Admission.admit(job, is_reserved) end
  return job
end
