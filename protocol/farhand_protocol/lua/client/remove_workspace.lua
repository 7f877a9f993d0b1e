-- Forgets a workspace. Its worker deletes the folder, now or when it is back.
-- In:  its name, its id before or after a move, and the most `uses` that it may have or ''.
-- Out: 1 if it is gone, or nil if it has been used more often.
local Removal = require 'workspaces/removal'
local Workspace = require 'workspaces/record'

local space, most_uses = Workspace.read(ARGV[1]), tonumber(ARGV[3])
if not space or space.id:gsub('%.%d+$', '') ~= ARGV[2]:gsub('%.%d+$', '') then return 1 end
if most_uses and tonumber(space.uses or 0) > most_uses then return nil end
Removal.remove(space)
return 1
