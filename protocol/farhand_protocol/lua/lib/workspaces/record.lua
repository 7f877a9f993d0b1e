-- A workspace is a folder on one disk. Its jobs go to the worker that has that disk now, so a
-- worker that is started again finds them. In Lua it is a table with a `name`.

-- A worker without a data folder lacks this label.
local CAPABILITY = '~workspaces=1'

function Workspace.save(space, fields)
  write_hash(KEY.workspace .. space.name, fields)
  for name, value in pairs(fields) do space[name] = value end
end

-- The id of the worker that has the workspace's disk, or nil while it is away.
function Workspace.worker_id(space)
  local id = space.disk and call('HGET', KEY.disks, space.disk)
  return id and not Worker.is_silent(id) and id or nil
end

-- Jobs that wait for it may now start, or fail.
local function note_change(name)
  Changes.note('workspace', name)
  Changes.wake_scheduler()
end

local function settle(space, state, message)
  Workspace.save(space, {state = state, message = message, settled_uses = space.uses or 0,
    ready_at = space.ready_at or NOW})
  note_change(space.name)
end

-- Its creator renews a lease until it has submitted the set-up. From then on that job decides, so
-- the creator may die. The scheduler reads the workspace as soon as the job has ended.
local function follow_creation(space)
  local job = space.setup_job and read_hash(KEY.job .. space.setup_job)
  if not job then
    if now <= (tonumber(space.creating_until) or 0) then return end
    settle(space, 'failed', 'its creation was interrupted')
  elseif job.state == 'succeeded' then
    settle(space, 'ready', '')
  elseif job.finished_at then
    local cause = job.message or job.signal or job.exit_code and 'exit code ' .. job.exit_code
    settle(space, 'failed', 'its set-up failed (' .. (cause or job.state) .. ')')
  end
end

function Workspace.read(name)
  local space = read_hash(KEY.workspace .. name)
  if not (space and space.id and space.queue) then return nil end
  space.name = name
  if space.state == 'creating' then follow_creation(space) end
  return space
end

-- Returns why this record cannot run in `space`, the workspace that it names, or nil if it can.
function Workspace.refuse(record, space)
  if not space then
    local may_make = record.sandbox and not record.slotless
      and call('EXISTS', KEY.snapshot .. record.workspace) == 0
    return not may_make and {'no_workspace', record.workspace}
  end
  if record.queue ~= 'default' and record.queue ~= space.queue then
    return {'other_queue', space.queue}
  end
  return record.slotless and not Workspace.worker_id(space)
    and {'workspace_away', space.worker or ''}
end

-- A workspace with limits books those while anything runs in it. A job's own cores or memory lie
-- within them, and must not wait for as much again to be free.
local function cover_needs(record, limits)
  local own, covered = {}, {}
  for pair, name in record.needs:gmatch('(([^=,]+)=%d+)') do
    table.insert((name == 'cpus' or name == 'memory') and limits[name] and covered or own, pair)
  end
  record.needs = own[1] and table.concat(own, ',')
  record.covered = covered[1] and table.concat(covered, ',')
end

-- Completes the record of a job that names a workspace. One that asks for a sandbox makes it.
function Workspace.join(record, job_id, space)
  local route = record.route or ''
  if not space then
    space = {name = record.workspace}
    local abilities = {}  -- Those of its sandbox. The job's labels and secrets are its own.
    for label in route:gmatch('~%a+=1') do
      if label ~= '~id=1' then abilities[#abilities + 1] = label end
    end
    if record.context then Archives.use(record.context) end
    Workspace.save(space, {id = space.name .. '-' .. redis.sha1hex(job_id):sub(1, 8), setups = '',
      state = 'ready', queue = record.queue, user = record.user, sandbox = record.sandbox,
      context = record.context, route = table.concat(abilities, '+')})
    call('SADD', KEY.workspaces, space.name)
  end
  Workspace.save(space, {used_at = NOW})  -- Retention must not remove it under a new job.
  record.queue, record.sandbox = space.queue, nil
  if record.needs and not record.session then
    local is_read, limits = pcall(cjson.decode, space.sandbox)
    if is_read and type(limits) == 'table' then cover_needs(record, limits) end
  end
  -- What its worker must be able to do, since that may have been started again without it.
  for label in ((space.route or '') .. '+' .. CAPABILITY):gmatch('~[^+]+') do
    if not route:find(label, 1, true) then route = label .. '+' .. route end
  end
  record.route = route:gsub('%+$', '')
end

-- Whether this worker may take a job of this workspace. Any may take one whose workspace is gone or
-- has failed, since that only fails it.
function Workspace.allows(space, worker)
  return not space or space.state == 'failed'
    or space.state == 'ready' and space.disk == worker.disk
end

-- For the worker that has claimed this job, as JSON.
function Workspace.describe(job, space)
  space = space or {name = job.workspace}
  if space.drained then call('HDEL', KEY.workspace .. space.name, 'drained') end
  return cjson.encode({name = space.name, id = space.id, env = space.env, is_new = not space.made,
    failure = space.state == 'failed' and (space.message or '') or nil, slotless = job.slotless,
    idle_expiry = space.idle_expiry, sandbox = space.sandbox, secrets = space.secrets,
    has_moved = space.generation ~= nil, checkpoint = space.restoring,
    fallback = space.restoring and space.checkpoint, fallback_at = space.checkpointed_at,
    restored_from = space.restored_from, covered = job.covered, move_after = space.move_after,
    is_shared = space.shares_source, needs_whole = space.needs_whole, missing = space.missing,
    moved_unsaved = space.moved_unsaved, may_lack_work = space.unsaved_copies ~= nil})
end

-- One of its jobs has ended in whatever way, and may have changed its files. If that `has_run`
-- there, the workspace stays on its disk from now on, and a missing folder is a loss.
function Workspace.note_use(job, has_run)
  local key = KEY.workspace .. job.workspace
  local id, disk, uses, state, saved_uses, stack = unpack(call('HMGET', key, 'id', 'disk', 'uses',
    'state', 'saved_uses', 'stack'))
  if not disk then return end
  local fields = {uses = string.format('%d', (tonumber(uses) or 0) + 1)}
  -- The job's workspace may have been removed meanwhile, and another made under its name.
  if has_run and id == job.workspace_id then fields.made, fields.used_at = '1', NOW end
  if job.only_reads and stack and (uses or '0') == saved_uses then
    fields.saved_uses = fields.uses
  else
    call('SADD', KEY.unsaved .. disk, job.workspace)
  end
  write_hash(key, fields)
  if state == 'creating' then note_change(job.workspace) end
  if not has_run then Inbox.send_chores(disk) end
end
