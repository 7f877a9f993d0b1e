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

-- Sessions that could use the same workers wait together, so that they hold up no others.
local function wait_for_seat(session, turn)
  local group = lane_of(turn) .. ' ' .. (is_bound_home(session, turn) and session.home or '')
  update_session(session, {waits_in = group})
  call('SADD', KEY.seatless, group)
  call('ZADD', KEY.unplaced .. group, turn.sequence, session.key)
end

-- Takes the session's next step, whatever that is. Returns false if no seat is in sight.
local function advance(key)
  local session = read_session(key)
  if session and session.waits_in then
    call('ZREM', KEY.unplaced .. session.waits_in, key)
    update_session(session, {waits_in = false})
  end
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
    wait_for_seat(session, turn)
    return is_evicting(session)
  end
  return true
end

-- The group that has waited longest goes first, and each only until one has no seat in sight.
local function seat_the_unplaced()
  local groups = {}
  for _, group in ipairs(call('SMEMBERS', KEY.seatless)) do
    local since = call('ZRANGE', KEY.unplaced .. group, 0, 0, 'WITHSCORES')[2]
    if since then table.insert(groups, {group, tonumber(since)}) end
    if not since then call('SREM', KEY.seatless, group) end
  end
  table.sort(groups, function(a, b) return a[2] < b[2] end)
  for _, group in ipairs(groups) do
    for _, key in ipairs(call('ZRANGE', KEY.unplaced .. group[1], 0, 49)) do
      call('ZREM', KEY.unplaced .. group[1], key)
      if not advance(key) then break end
    end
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
    if session.dialect and not NEVER_BEGAN[reason] then
      update_session(session, {had_context = 1})
    end
  end
  call('ZREM', KEY.line .. session.key, job.id)
  if reason == 'session_gone' then return end  -- It is about to join the line again.
  advance(session.key)
  seat_the_unplaced()
end
