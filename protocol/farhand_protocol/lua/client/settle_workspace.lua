-- Ends the creation of a workspace, or says that it is still under way.
-- In:  its name, the token of its creation, 'ready' or 'failed' or 'creating', the cause of a
--      failure, how long in ms its creator may be silent, and the id of its set-up's job or ''.
-- Out: 1, or nil if it has been removed.
local Workspace = require 'workspaces/record'

local name, token, state, message, lease, setup_job = unpack(ARGV)
local space = Workspace.read(name)
if not space or space.id ~= name .. '-' .. token then return nil end
if space.state == 'ready' then return 1 end
Workspace.settle(space, state, message)
Workspace.save(space, {creating_until = now + lease})
if setup_job ~= '' then Workspace.save(space, {setup_job = setup_job}) end
return 1
