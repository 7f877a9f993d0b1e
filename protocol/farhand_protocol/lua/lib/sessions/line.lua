-- A session's turns wait in a line, in the state `waiting`. The first goes straight to the worker
-- that has the session's process. If there is none, it waits for the scheduler to offer a seat.

function Line.first(key)
  while true do
    local id = call('ZRANGE', KEY.line .. key, '0', '0')[1]
    local turn = id and Job.read(id)
    if not id or turn and turn.state == 'waiting' then return turn end
    call('ZREM', KEY.line .. key, id)
  end
end

function Line.forget(key)
  Folder.discard(key)
  Seats.set_waiting({key = key}, false)
  call('DEL', KEY.session .. key)
  call('ZREM', KEY.sessions, key)
end

local function come_to_rest(session)
  if session.job then
    Seats.score(session, session.background == session.job and '+inf' or NOW)
  elseif session.dialect then
    call('ZADD', KEY.sessions, NOW, session.key)
  else
    Line.forget(session.key)  -- It was closed.
  end
end

-- Takes the session's next step, whatever that is. The other arguments save reading them.
function Line.advance(key, session, turn)
  session = session or Seats.read_session(key)
  if not session or session.turn or session.closing then return end
  turn = turn or Line.first(key)
  local restarts = turn and Seats.needs_restart(session, turn)
  if session.job then
    if not Seats.is_staying(session.worker) then
      return Seats.stop_process(session, 'worker_draining')
    end
    -- If the new process has needs, the old one stays until the scheduler finds a worker with them.
    if restarts and not turn.needs then return Seats.stop_process(session, 'session_restarted') end
  elseif session.worker then
    Seats.leave(session)
  end
  if turn and (restarts or not session.job or session.waits == turn.id) then
    return Seats.set_waiting(session, turn.id)
  end
  Seats.set_waiting(session, false)
  if not turn then return come_to_rest(session) end
  Seats.score(session, '+inf')
  Inbox.make_ready(session.worker, 'turn ' .. key)
end

function Line.stop(key, reason)
  Seats.stop_process(Seats.read_session(key) or {}, reason)
end

-- For a session that has a process: stops that if it has been idle for too long, or must go.
function Line.stop_if_done(key, worker_id)
  if not Seats.is_staying(worker_id) then return Line.advance(key) end
  local idle_since = tonumber(call('ZSCORE', KEY.hosted .. worker_id, key)) or -1
  if idle_since >= 0
      and now - idle_since >= (tonumber(call('HGET', KEY.session .. key, 'idle_expiry')) or 0) then
    Line.stop(key, 'session_idle')
  end
end

-- `session` saves reading it.
function Line.join(turn, session)
  Rq.defer(turn)
  if turn.queue_timeout then Queue.set_timer(turn, 'expires_at', now + turn.queue_timeout) end
  local is_first = call('EXISTS', KEY.line .. turn.session) == 0
  call('ZADD', KEY.line .. turn.session, turn.sequence, turn.id)
  if not (session and session.job) then call('ZADD', KEY.sessions, '+inf', turn.session) end
  if is_first or not session then Line.advance(turn.session, session, is_first and turn) end
end

-- Why a waiting turn has not begun, unless its session or the workers are merely busy.
function Line.obstacle(turn)
  local session = Seats.read_session(turn.session)
  if not session then return nil end
  if session.worker then
    return Worker.is_silent(session.worker) and 'worker_lost', "its session's worker did not answer"
  end
  return not (session.hostable and call('EXISTS', KEY.scheduler) == 1) and 'no_worker',
    'no worker could host its session'
end

local function end_turn(session, turn, reason)
  local has_worked = session.dialect and reason ~= 'session_gone'
  -- An agent that exits or hangs without naming a conversation has been given a wrong flag, say.
  local is_stillborn = RULE.NEVER_BEGAN[reason] or turn.state ~= 'succeeded' and not session.job
    and session.dialect ~= 'shell' and turn.tries_setup
  Seats.update_session(session,
    {turn = false, used_at = NOW, had_context = has_worked and not is_stillborn and '1' or nil})
  if not has_worked then return end
  local is_undone = is_stillborn and not session.job
  if turn.tries_setup then Setup.settle(session.key, not is_undone) end
  if is_undone and call('HGET', KEY.session .. session.key, 'turns') == '1'
      and call('EXISTS', KEY.line .. session.key) == 0 then
    Seats.update_session(session, {dialect = false})  -- It has had no other set-up.
  end
end

-- For a turn or a host that has ended, or is being deleted.
function Line.leave(job, reason)
  local session = Seats.read_session(job.session or job.hosts)
  if not session then return end
  if job.hosts and session.job == job.id then
    Seats.update_session(session, {job = false, closing = false, background = false,
      ended = reason or 'exit_code'})
  elseif session.turn == job.id then
    end_turn(session, job, reason)
  else
    call('ZREM', KEY.line .. session.key, job.id)
  end
  if reason == 'session_gone' then return end  -- It is about to join the line again.
  Line.advance(session.key, not job.tries_setup and session)
end
