-- A session's turns wait in a line, in the state `waiting`. The first is offered to the session's
-- worker, whose claim starts it, and with it the job that hosts the process if there is none.
--#include queue
--#include seats

local NEVER_BEGAN = {not_found = true, cannot_execute = true, bad_cwd = true, bad_spec = true,
  session_gone = true}

local function first_in_line(key)
  while true do
    local id = call('ZRANGE', KEY.line .. key, 0, 0)[1]
    local turn = id and read_job(id)
    if not id or turn and turn.state == 'waiting' then return turn end
    call('ZREM', KEY.line .. key, id)
  end
end

local function come_to_rest(session)
  if session.job then
    call('ZADD', KEY.hosted .. session.worker, now, session.key)
  elseif session.dialect then
    call('ZADD', KEY.sessions, now, session.key)
  else
    call('DEL', KEY.session .. session.key)  -- It was closed.
    call('ZREM', KEY.sessions, session.key)
  end
end

-- Takes the session's next step, whatever that is. Returns false if it lacks a seat.
local function advance(key)
  local session = read_session(key)
  call('ZREM', KEY.unplaced, key)
  if not session or session.turn or session.closing then return true end
  local turn = first_in_line(key)
  if session.job then
    local reason = not is_staying(session.worker) and 'worker_draining'
      or turn and needs_restart(session, turn) and 'session_restarted'
    if reason then
      stop_process(session, reason)
      return true
    end
  elseif session.worker and not (turn and can_host(read_worker(session.worker), turn)) then
    leave_seat(session)
  end
  if not turn then
    come_to_rest(session)
  elseif session.worker or find_seat(session, turn) then
    call('ZADD', KEY.hosted .. session.worker, '+inf', key)
    if call('SADD', KEY.ready .. session.worker, key) == 1 then
      send(session.worker, '{"type":"poke"}')
    end
  else
    call('ZADD', KEY.unplaced, turn.sequence, key)
    return false
  end
  return true
end

-- Oldest first. It gives up after `patience` sessions for which there is still no seat.
local function seat_the_unplaced(patience)
  for _, key in ipairs(call('ZRANGE', KEY.unplaced, 0, 199)) do
    if not advance(key) then patience = patience - 1 end
    if patience == 0 then return end
  end
end

local function join_line(turn)
  call('HSET', RQ.job .. turn.id, 'status', 'deferred')
  call('ZADD', RQ.deferred .. rq_queue(turn), '+inf', turn.id)
  call('SADD', RQ.queues, LANE_KEY .. lane_of(turn))
  if turn.queue_timeout then set_timer(turn, 'expires_at', now + turn.queue_timeout) end
  call('ZADD', KEY.line .. turn.session, turn.sequence, turn.id)
  call('ZADD', KEY.sessions, '+inf', turn.session)
  advance(turn.session)
end

-- For a turn or a host that has ended, or is being deleted.
local function leave_session(job, reason)
  local session = read_session(job.session or job.hosts)
  if not session then return end
  if job.hosts and session.job == job.id then
    update_session(session, {job = false, closing = false})
  elseif session.turn == job.id then
    update_session(session, {turn = false, used_at = now})
    if session.dialect and not NEVER_BEGAN[reason] then update_session(session, {had_context = 1}) end
  end
  call('ZREM', KEY.line .. session.key, job.id)
  if reason == 'session_gone' then return end  -- It is about to join the line again.
  advance(session.key)
  seat_the_unplaced(8)
end
