-- Tracks which worker hosts each session, so that a worker never exceeds its --sessions. That
-- place is a seat: it is taken when a turn is sent there, and freed when the process has gone.
-- Seats are scored by when they fell idle, else +inf.
local Amounts = require 'scheduling/amounts'
local Fleet = require 'workers/fleet'
local Inbox = require 'workers/inbox'
local Job = require 'job/record'
local Worker = require 'workers/record'
local Workspace = require 'workspaces/record'

local Seats = {}

-- An idle session gives up its seat when so many workers have been found to have none free.
local EVICT_AFTER = 128

function Seats.read_session(key)
  local fields = call('HMGET', KEY.session .. key,
    'dialect', 'setup', 'worker', 'home', 'job', 'turn', 'closing', 'agent_id', 'evicting',
    'waits_in', 'needs', 'limits', 'workspace', 'folder')
  if not (fields[1] or fields[3]) then return nil end
  return {key = key, dialect = fields[1], setup = fields[2], worker = fields[3], home = fields[4],
    job = fields[5], turn = fields[6], closing = fields[7], agent_id = fields[8],
    evicting = fields[9], waits_in = fields[10], needs = fields[11], limits = fields[12],
    workspace = fields[13], folder = fields[14]}
end

-- A value of false removes its field.
function Seats.update_session(session, fields)
  for name, value in pairs(fields) do
    if value then
      call('HSET', KEY.session .. session.key, name, value)
    elseif session[name] ~= false then
      call('HDEL', KEY.session .. session.key, name)
    end
    session[name] = value
  end
end

function Seats.stop_process(session, reason)
  local host = session.job and not session.closing and Job.read(session.job)
  if not (host and host.owner) then return end
  Seats.update_session(session, {closing = 1})
  call('ZADD', KEY.hosted .. session.worker, '+inf', session.key)
  Inbox.order_kill(host, reason)
end

function Seats.is_staying(worker_id)
  local lease, draining = unpack(call('HMGET', KEY.worker .. worker_id, 'lease', 'draining'))
  return lease and not draining
end

-- What the process that would take this turn needs.
function Seats.needs(session, turn)
  if turn.setup then return turn.needs or '' end
  return session.needs or ''
end

function Seats.workspace(session, turn)
  return turn.workspace or not turn.setup and session.workspace
end

function Seats.can_host(worker, session, turn)
  local workspace, needs = Seats.workspace(session, turn), Seats.needs(session, turn)
  return worker and not (worker.draining or worker.problem) and tonumber(worker.sessions or 0) > 0
    and Worker.serves(worker, turn.queue, turn.route)
    and Amounts.fit(needs, Amounts.parse(worker.offers))
    and (not workspace or Workspace.is_for(worker, workspace, turn.route, needs))
end

function Seats.needs_restart(session, turn)
  return turn.fresh or turn.setup and turn.setup ~= session.setup
end

function Seats.drops_context(session, turn)
  if turn.keep_context and turn.setup and not turn.fresh then
    return call('HGET', KEY.turn .. turn.id, 'dialect') ~= session.dialect
  end
  return Seats.needs_restart(session, turn)
end

-- Whether its conversation or its files are on its last worker.
function Seats.is_bound_home(session, turn)
  return session.agent_id and not Seats.drops_context(session, turn)
    or session.folder and not turn.fresh
end

function Seats.is_evicting(session)
  return session.evicting and call('HEXISTS', KEY.job .. session.evicting, 'owner') == 1
end

-- Iterates over the workers that could host it now, or over those of them that have this name.
local function hosts(session, turn, name)
  local workspace, needs = Seats.workspace(session, turn), Seats.needs(session, turn)
  local space = workspace and Workspace.read(workspace)
  if space and space.state ~= 'failed' then
    Workspace.place(space, turn.route, needs)
    local id = space.state == 'ready' and Workspace.worker_id(space)
    local worker = id and Worker.read(id)
    local is_host = Seats.can_host(worker, session, turn) and (not name or worker.name == name)
    return function(_, previous) return is_host and not previous and worker or nil end
  end
  local serving = Fleet.serving(turn.queue, turn.route, needs)
  return function()
    for worker in serving do
      if (not name or worker.name == name) and tonumber(worker.sessions or 0) > 0
          and Fleet.is_available(worker) then
        return worker
      end
    end
  end
end

-- Only the worker that it is bound to, if that one is there.
local function candidates(session, turn)
  local home = Seats.is_bound_home(session, turn) and session.home
  return hosts(session, turn, home and hosts(session, turn, home)() and home)
end

function Seats.could_be_hosted(session, turn)
  return hosts(session, turn)() ~= nil
end

-- Whether this worker lacks the room for the session's process, and another has a seat and room.
function Seats.has_better(worker, session, turn)
  local needs = Seats.needs(session, turn)
  if Amounts.fit(needs, Amounts.spare(worker)) then return false end
  for other in candidates(session, turn) do
    if other.id ~= worker.id and call('ZCARD', KEY.hosted .. other.id) < tonumber(other.sessions)
        and Amounts.fit(needs, Amounts.spare(other)) then
      return true
    end
  end
  return false
end

-- Returns whether it has a seat now. If not, it may have had an idle session stopped for one.
function Seats.find_seat(session, turn)
  local roomiest, most_room, idlest, idle_since = nil, 0, nil, math.huge
  local compared = 0
  for worker in candidates(session, turn) do
    local seats = KEY.hosted .. worker.id
    local room = worker.sessions - call('ZCARD', seats)
    -- One whose resources are taken is chosen only if no other has a seat.
    if not Amounts.fit(Seats.needs(session, turn), Amounts.spare(worker)) then
      room = math.min(room, 0.5)
    end
    if room > most_room then roomiest, most_room = worker, room end
    local key, since = unpack(call('ZRANGEBYSCORE', seats, 0, '(+inf', 'WITHSCORES', 'LIMIT', 0, 1))
    if key and tonumber(since) < idle_since then idlest, idle_since = key, tonumber(since) end
    compared = compared + 1
    if most_room >= 1 and compared >= Fleet.SAMPLE or idlest and compared >= EVICT_AFTER then
      break
    end
  end
  if roomiest then
    Seats.update_session(session, {worker = roomiest.id, evicting = false})
    return true
  end
  local victim = idlest and Seats.read_session(idlest)
  if victim and not Seats.is_evicting(session) then
    Seats.update_session(session, {evicting = victim.job})
    Seats.stop_process(victim, 'session_evicted')
  end
  return false
end

function Seats.leave_seat(session)
  call('ZREM', KEY.hosted .. session.worker, session.key)
  call('SREM', KEY.ready .. session.worker, session.key)
  Seats.update_session(session, {worker = false})
end

return Seats
