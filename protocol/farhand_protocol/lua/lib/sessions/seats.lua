-- Tracks which worker hosts each session, so that a worker never exceeds its --sessions. That
-- place is a seat: it is taken when a process is started, and freed when the process has gone.
-- A seat is scored by when it fell idle, +inf while it is busy, or -1 while it is being freed.

local FIELDS = {'dialect', 'setup', 'worker', 'home', 'job', 'turn', 'closing', 'agent_id', 'waits',
  'hostable', 'needs', 'limits', 'workspace', 'folder', 'ended', 'queue', 'route', 'background'}

function Seats.read_session(key)
  local session = {key = key}
  for i, value in ipairs(call('HMGET', KEY.session .. key, unpack(FIELDS))) do
    session[FIELDS[i]] = value
  end
  return (session.dialect or session.worker) and session or nil
end

-- A value of false removes its field.
function Seats.update_session(session, fields)
  for name, value in pairs(fields) do
    if not value and session[name] ~= false then call('HDEL', KEY.session .. session.key, name) end
    session[name], fields[name] = value, value or nil
  end
  if next(fields) then write_hash(KEY.session .. session.key, fields) end
end

function Seats.score(session, score)
  call('ZADD', KEY.hosted .. session.worker, score, session.key)
  Changes.note('hosting', session.worker)
end

function Seats.leave(session)
  call('ZREM', KEY.hosted .. session.worker, session.key)
  Changes.note('hosting', session.worker)
  Seats.update_session(session, {worker = false})
end

-- `turn_id` is the turn that waits for the scheduler, or false if none does any longer.
function Seats.set_waiting(session, turn_id)
  if session.waits == turn_id then return end
  Seats.update_session(session, {waits = turn_id, hostable = false})
  call(turn_id and 'SADD' or 'SREM', KEY.waiting_sessions, session.key)
  Changes.note('session', session.key)
  if turn_id then Changes.contest() end
end

function Seats.stop_process(session, reason)
  local host = session.job and not session.closing and Job.read(session.job)
  if not (host and host.owner) then return end
  Seats.update_session(session, {closing = 1})
  Seats.set_waiting(session, false)
  Seats.score(session, reason == 'session_restarted' and '+inf' or '-1')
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

function Seats.needs_restart(session, turn)
  return turn.fresh or turn.setup and turn.setup ~= session.setup
end

function Seats.drops_context(session, turn)
  if turn.keep_context and turn.setup and not turn.fresh then
    return call('HGET', KEY.turn .. turn.id, 'dialect') ~= session.dialect
  end
  return Seats.needs_restart(session, turn)
end

-- Whether its conversation or its files are on its last worker, or it is being restarted there.
function Seats.is_bound_home(session, turn)
  return session.agent_id and not Seats.drops_context(session, turn)
    or session.folder and not turn.fresh or session.ended == 'session_restarted'
end
