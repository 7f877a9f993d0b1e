-- Creates a workspace, which takes only jobs without a slot until `settle_workspace` is called.
-- In:  its name, a new token, its first fields as JSON (`NewWorkspace`), the workspace that it will
--      be a fork of or '', how long in ms its creator may be silent, and further labels that its
--      first worker must have.
-- Out: {'created'} and the id of the workspace to copy, unless it is restored on another worker;
--      {'exists'}, {'no_worker'}, or for a fork
--      {'no_source'}, {'source_unready'} or {'source_away'}.
local Archives = require 'storage/archives'
local Lease = require 'workers/lease'
local Worker = require 'workers/record'
local Workspace = require 'workspaces/record'

local name, token, given, source_name, lease, first_route = unpack(ARGV)
Lease.reap()
local known, source = Workspace.read(name), source_name ~= '' and Workspace.read(source_name)
if known and known.id ~= name .. '-' .. token then return {'exists'} end
if known then return {'created', source and not known.restoring and source.id} end

local fields = cjson.decode(given)
fields.state, fields.creating_until = 'creating', now + lease
if source_name == '' then
  local space = Workspace.create(name, token, fields)
  Workspace.place(space, first_route)
  if space.disk then return {'created'} end
  call('DEL', KEY.workspace .. name)
  call('SREM', KEY.workspaces, name)
  return {'no_worker'}
end

if not source then return {'no_source'} end
if source.state ~= 'ready' then return {'source_unready'} end
Workspace.place(source)
local worker = Worker.read(Workspace.worker_id(source) or '')
if not worker then return {'source_away'} end
local variables = cjson.decode(source.env or '{}')
for key, value in pairs(cjson.decode(fields.env)) do variables[key] = value end
fields.queue, fields.route, fields.env = source.queue, source.route, cjson.encode(variables)
fields.needs, fields.sandbox, fields.secrets = source.needs, source.sandbox, source.secrets
fields.setups = source.setups and source.setups .. ' ' .. fields.setups
fields.idle_expiry = fields.idle_expiry or source.idle_expiry
fields.move_after = fields.move_after or source.move_after
local other, load = Workspace.least_loaded(source)
local is_full = call('SCARD', KEY.owned .. worker.id) >= tonumber(worker.slots)
if is_full and other and load < 1 and Workspace.is_saved(source)
    and Archives.use(source.checkpoint) then
  fields.checkpoint, fields.restoring = source.checkpoint, source.checkpoint
  fields.checkpointed_at, fields.generation = source.checkpointed_at, 0
  fields.restored_from = source.checkpointed_at
  Workspace.put_on(Workspace.create(name, token, fields), other)
  return {'created'}
end
Workspace.put_on(Workspace.create(name, token, fields), worker)
return {'created', source.id}
