-- A session's set-up. A new one waits with its turn, and is undone if its process never works, so
-- that a mistyped command costs one turn and not the conversation.

local FIELDS = {'dialect', 'setup', 'command', 'idle_expiry', 'queue', 'route', 'data', 'needs',
  'workspace'}
local OF_ITS_CONVERSATION = {'agent_id', 'cost', 'had_context', 'home'}

local function copy(names, from, from_prefix, to, to_prefix)
  for _, name in ipairs(names) do
    local value = call('HGET', from, from_prefix .. name)
    if value then
      call('HSET', to, to_prefix .. name, value)
    else
      call('HDEL', to, to_prefix .. name)
    end
  end
end

function Setup.take_from_turn(key, turn_id)
  copy(FIELDS, KEY.turn .. turn_id, '', KEY.session .. key, '')
end

-- Call before the turn's own replaces it.
function Setup.set_aside(key, turn)
  for _, names in ipairs({FIELDS, OF_ITS_CONVERSATION}) do
    copy(names, KEY.session .. key, '', KEY.session .. key, 'old ')
  end
  Job.save(turn, {tries_setup = 1})
end

function Setup.has_sandbox(route)
  return route and (route:find('~sandbox=') or route:find('~images='))
end

-- Whether a session has a sandbox, and whether the set-up of a turn that is being submitted has.
local function sandboxes(record)
  return Setup.has_sandbox(call('HGET', KEY.session .. record.session, 'route')),
    Setup.has_sandbox(record.route)
    or record.workspace and call('HEXISTS', KEY.workspace .. record.workspace, 'sandbox') == 1
end

function Setup.drops_sandbox(record)
  local had, has = sandboxes(record)
  return had and not has
end

-- An agent keeps its conversation in its HOME, and each sandbox has its own.
function Setup.enters_other_sandbox(record, session)
  local had, has = sandboxes(record)
  return has and ((record.workspace or false) ~= session.workspace or not (had or record.workspace))
end

-- Later turns must never fall back from a sandbox that was asked for. A workspace's stays the same.
local function may_be_stricter(session)
  local route, workspace, old =
    unpack(call('HMGET', session, 'route', 'workspace', 'old workspace'))
  return Setup.has_sandbox(route) and not (workspace and workspace == old)
end

-- For the end of a turn that has `tries_setup`.
function Setup.settle(key, has_worked)
  local session = KEY.session .. key
  local stays = has_worked or may_be_stricter(session)
  for _, names in ipairs({FIELDS, OF_ITS_CONVERSATION}) do
    if not stays then copy(names, session, 'old ', session, '') end
    for _, name in ipairs(names) do call('HDEL', session, 'old ' .. name) end
  end
end
