-- A workspace is a folder on one disk. Its jobs go to the worker that has that disk now, so a
-- worker that is started again finds them. In Lua it is a table with a `name`.
local Amounts = require 'scheduling/amounts'
local Fleet = require 'workers/fleet'
local Inbox = require 'workers/inbox'
local Job = require 'job/record'
local Worker = require 'workers/record'

local Workspace = {}

-- A worker without a data folder lacks this label.
local CAPABILITY = '~workspaces=1'
local MOVE_AFTER = 120000
Workspace.PAGE = 500

function Workspace.save(space, fields)
  write_hash(KEY.workspace .. space.name, fields)
  for name, value in pairs(fields) do space[name] = value end
end

-- The id of the worker that has the workspace's disk, or nil while it is away.
function Workspace.worker_id(space)
  local id = space.disk and call('HGET', KEY.disks, space.disk)
  return id and not Worker.is_silent(id) and id or nil
end

function Workspace.wake(space)
  local id = Workspace.worker_id(space)
  if id then Inbox.send_poke(id) end
end

function Workspace.settle(space, state, message)
  ignore_memory_limit()
  Workspace.save(space, {state = state, message = message, settled_uses = space.uses or 0})
  Workspace.wake(space)
end

-- Its creator renews a lease until it has submitted the set-up. From then on that job decides, so
-- the creator may die. The worker reads the workspace as soon as the job has ended.
local function follow_creation(space)
  local job = space.setup_job and read_hash(KEY.job .. space.setup_job)
  if not job then
    if now <= (tonumber(space.creating_until) or 0) then return end
    Workspace.settle(space, 'failed', 'its creation was interrupted')
  elseif job.state == 'succeeded' then
    Workspace.settle(space, 'ready', '')
  elseif job.finished_at then
    local cause = job.message or job.signal or job.exit_code and 'exit code ' .. job.exit_code
    Workspace.settle(space, 'failed', 'its set-up failed (' .. (cause or job.state) .. ')')
  end
end

function Workspace.read(name)
  local space = read_hash(KEY.workspace .. name)
  if not (space and space.id and space.queue) then return nil end
  space.name = name
  if space.state == 'creating' then follow_creation(space) end
  return space
end

-- A job with --sync makes a removed workspace anew, and must not thereby leave its sandbox.
function Workspace.create(name, token, fields)
  local space, former = {name = name}, call('GET', KEY.former_sandbox .. name)
  if former and fields.is_for_job and not fields.sandbox then
    local label = former:find('"image":', 1, true) and '~images=1' or '~sandbox=1'
    fields.sandbox, fields.route = former, fields.route and fields.route .. '+' .. label or label
  elseif former and not fields.is_for_job then
    call('DEL', KEY.former_sandbox .. name)
  end
  fields.is_for_job = nil
  fields.id, fields.used_at = name .. '-' .. token, now
  Workspace.save(space, fields)
  call('SADD', KEY.workspaces, name)
  return space
end

function Workspace.put_on(space, worker)
  if space.disk then call('SREM', KEY.on_disk .. space.disk, space.name) end
  local data = call('HGET', KEY.worker .. worker.id, 'data') or nil
  Workspace.save(space, {disk = worker.disk, worker = worker.name, data = data})
  call('SADD', KEY.on_disk .. worker.disk, space.name)
  call('HSET', KEY.disks_seen, worker.disk, now)
end

-- Only once its worker's lease has gone, so that the jobs there have ended or are lost.
local function may_leave_disk(space)
  if call('ZSCORE', KEY.leases, call('HGET', KEY.disks, space.disk) or '') then return false end
  if not space.made then return true end
  local away_for = now - (tonumber(call('HGET', KEY.disks_seen, space.disk)) or 0)
  return space.checkpoint and (space.drained or away_for > tonumber(space.move_after or MOVE_AFTER))
end

-- A new generation has a new id, and so a new folder. That is the fence: the copy that stays behind
-- gets no job and stores no checkpoint. Its worker compares it with this digest when it is back.
local function leave_disk(space)
  local generation, copy = (space.generation or 0) + 1, space.disk .. ' ' .. space.id .. '\n'
  if space.made and not Workspace.is_saved(space) then
    Workspace.save(space, {unsaved_copies = (space.unsaved_copies or '') .. copy})
  end
  call('SREM', KEY.unsaved .. space.disk, space.name)
  call('HSET', KEY.left_behind .. space.disk, space.id, space.name .. ' ' .. (space.digest or ''))
  Workspace.save(space, {generation = generation, restoring = space.checkpoint,
    restored_from = space.checkpointed_at,
    copies = (space.copies or '') .. copy,
    id = space.id:gsub('%.%d+$', '') .. '.' .. generation})
  call('HDEL', KEY.workspace .. space.name, 'made', 'drained')
  space.made, space.drained = nil, nil
end

-- Of the workers that could keep it, or of a sample if there are many. Also returns its load, which
-- is 1 with every slot taken.
function Workspace.least_loaded(space, route, needs)
  local best, least, compared = nil, nil, 0
  for worker in Fleet.serving(space.queue, (route or '') .. '+' .. (space.route or ''), needs) do
    if worker.disk and Amounts.fit(space.needs or '', Amounts.parse(worker.offers))
        and Fleet.is_available(worker) then
      local load = call('SCARD', KEY.owned .. worker.id) / worker.slots
        + call('SCARD', KEY.on_disk .. worker.disk) / 1e6
      if not least or load < least then best, least = worker, load end
      compared = compared + 1
      if compared == Fleet.SAMPLE then break end
    end
  end
  return best, least
end

-- Gives it a worker, if it has none or its own has been gone for too long.
function Workspace.place(space, route, needs)
  local best = (not space.disk or may_leave_disk(space))
    and Workspace.least_loaded(space, route, needs)
  if best then
    ignore_memory_limit()
    if space.disk then leave_disk(space) end
    Workspace.put_on(space, best)
    Inbox.send_poke(best.id)
  end
end

-- Returns why this record cannot run in the workspace that it names, or nil if it can.
function Workspace.refuse(record)
  local space = Workspace.read(record.workspace)
  if not space then
    return (record.slotless or not record.sandbox) and {'no_workspace', record.workspace} or nil
  end
  if record.queue ~= 'default' and record.queue ~= space.queue then
    return {'other_queue', space.queue}
  end
  if not record.slotless then return nil end
  Workspace.place(space)
  if not Workspace.worker_id(space) then return {'workspace_away', space.worker or ''} end
end

-- Completes the record of a job that names a workspace. One that asks for a sandbox makes it.
function Workspace.join(record, job_id)
  local route = record.route or ''
  local space = Workspace.read(record.workspace) or Workspace.create(record.workspace,
    redis.sha1hex(job_id):sub(1, 8), {state = 'ready', queue = record.queue, is_for_job = true,
      user = record.user, sandbox = record.sandbox, setups = '',
      route = route:match('~sandbox=1') or route:match('~images=1')})
  record.queue, record.sandbox = space.queue, nil
  Workspace.place(space, record.route, record.needs)
  -- What its worker must be able to do, since that may have been started again without it.
  for label in ((space.route or '') .. '+' .. CAPABILITY):gmatch('~[^+]+') do
    if not route:find(label, 1, true) then route = label .. '+' .. route end
  end
  record.route = route:gsub('%+$', '')
end

-- Whether this worker is the one to take a job of this workspace now. Any may take one whose
-- workspace is gone or has failed, since that only fails it.
function Workspace.is_for(worker, name, route, needs)
  local space = Workspace.read(name)
  if not space or space.state == 'failed' then return true end
  Workspace.place(space, route, needs)
  return space.state == 'ready' and space.disk == worker.disk
end

-- For the worker that has claimed this job, as JSON.
function Workspace.describe(job)
  local space = Workspace.read(job.workspace)
  local problem = not space and 'has been removed'
    or space.state == 'failed' and not job.slotless and 'cannot be used: ' .. (space.message or '')
  if problem then
    return cjson.encode({name = job.workspace, problem = problem, slotless = job.slotless ~= nil})
  end
  Workspace.save(space, {used_at = now})
  Job.save(job, {workspace_id = space.id})
  if space.drained then call('HDEL', KEY.workspace .. space.name, 'drained') end
  return cjson.encode({name = space.name, id = space.id, env = space.env, is_new = not space.made,
    slotless = job.slotless ~= nil, idle_expiry = tonumber(space.idle_expiry),
    sandbox = space.sandbox, secrets = space.secrets,
    has_moved = space.generation ~= nil, checkpoint = space.restoring,
    restored_from = tonumber(space.restored_from)})
end

-- A job has run there. From now on the workspace stays on its disk, and a missing folder is a loss.
function Workspace.note_use(job)
  local space = Workspace.read(job.workspace)
  -- The job's workspace may have been removed meanwhile, and another made under its name.
  if not space or space.id ~= job.workspace_id then return end
  if space.disk == call('HGET', KEY.worker .. job.owner, 'disk') then
    Workspace.save(space, {made = 1, used_at = now})
  end
end

-- One of its jobs has ended in whatever way, and may have changed its files.
function Workspace.note_unsaved(name)
  local disk = call('HGET', KEY.workspace .. name, 'disk')
  if not disk then return end
  call('HINCRBY', KEY.workspace .. name, 'uses', 1)
  call('SADD', KEY.unsaved .. disk, name)
end

function Workspace.is_saved(space)
  return space.checkpoint and space.saved_uses == space.uses and space.checkpoint_problem == ''
end

return Workspace
