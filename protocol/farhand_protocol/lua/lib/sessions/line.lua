-- A session's turns wait in a line, in the state `waiting`. The first is offered to the session's
-- worker, whose claim starts it, and with it the job that hosts the process if there is none.
local Fleet = require 'workers/fleet'
local Folder = require 'sessions/folder'
local Inbox = require 'workers/inbox'
local Job = require 'job/record'
local Queue = require 'scheduling/queue'
local Rq = require 'job/rq'
local Seats = require 'sessions/seats'
local Setup = require 'sessions/setup'
local Worker = require 'workers/record'

local Line = {}

local REVIEW_EVERY = 250
local NEVER_BEGAN = {not_found = true, cannot_execute = true, bad_cwd = true, bad_spec = true,
  bad_workspace = true, no_sandbox = true, no_secret = true, session_gone = true}

-- Among the turns of different sessions, the lowest goes first.
function Line.rank(turn)
  return turn.sequence - (turn.priority or 0) * 2 ^ 32
end

function Line.first(key)
  while true do
    local id = call('ZRANGE', KEY.line .. key, 0, 0)[1]
    local turn = id and Job.read(id)
    if not id or turn and turn.state == 'waiting' then return turn end
    call('ZREM', KEY.line .. key, id)
  end
end

function Line.forget(key)
  Folder.discard(key)
  call('DEL', KEY.session .. key)
  call('ZREM', KEY.sessions, key)
end

local function come_to_rest(session)
  if session.job then
    local is_busy = call('HGET', KEY.session .. session.key, 'background') == session.job
    call('ZADD', KEY.hosted .. session.worker, is_busy and '+inf' or now, session.key)
  elseif session.dialect then
    call('ZADD', KEY.sessions, now, session.key)
  else
    Line.forget(session.key)  -- It was closed.
  end
end

-- Sessions that could use the same workers wait together, so that they hold up no others.
local function wait_for_seat(session, turn)
  local home = Seats.is_bound_home(session, turn) and session.home or ''
  local group = Rq.lane_of(turn) .. ' ' .. home .. ' ' .. Seats.needs(session, turn)
    .. ' ' .. (Seats.workspace(session, turn) or '')
  Seats.update_session(session, {waits_in = group})
  call('SADD', KEY.seatless, group)
  call('ZADD', KEY.unplaced .. group, Line.rank(turn), session.key)
end

-- Takes the session's next step, whatever that is. Returns false if no seat is in sight.
function Line.advance(key)
  local session = Seats.read_session(key)
  if session and session.waits_in then
    call('ZREM', KEY.unplaced .. session.waits_in, key)
    Seats.update_session(session, {waits_in = false})
  end
  if not session or session.turn or session.closing then return true end
  local turn = Line.first(key)
  if session.job then
    local reason = not Seats.is_staying(session.worker) and 'worker_draining'
      or turn and Seats.needs_restart(session, turn) and 'session_restarted'
    -- The old process keeps its context for as long as no worker could start the new one.
    if reason == 'session_restarted' and turn.needs
        and not Seats.could_be_hosted(session, turn) then
      wait_for_seat(session, turn)
      return false
    elseif reason then
      Seats.stop_process(session, reason)
      return true
    end
  elseif session.worker
      and not (turn and Seats.can_host(Worker.read(session.worker), session, turn)) then
    Seats.leave_seat(session)
  end
  if not turn then
    come_to_rest(session)
  elseif session.worker or Seats.find_seat(session, turn) then
    call('ZADD', KEY.hosted .. session.worker, '+inf', key)
    if call('SADD', KEY.ready .. session.worker, key) == 1 then
      Inbox.send(session.worker, '{"type":"poke"}')
    end
  else
    wait_for_seat(session, turn)
    return Seats.is_evicting(session)
  end
  return true
end

-- The group that has waited longest goes first, and each only until one has no seat in sight.
function Line.seat_the_unplaced()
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
      if not Line.advance(key) then break end
    end
  end
end

-- For a renewal. In a large fleet, one every so often does it for all.
function Line.review_the_unplaced()
  if call('EXISTS', KEY.seatless) == 0 then return end
  if Fleet.is_large() then
    if math.abs(now - (call('HGET', KEY.upkeep, 'seated_at') or 0)) < REVIEW_EVERY then return end
    call('HSET', KEY.upkeep, 'seated_at', now)
  end
  Line.seat_the_unplaced()
end

function Line.join(turn)
  Rq.defer(turn)
  Rq.add_lane(Rq.lane_of(turn))
  if turn.queue_timeout then Queue.set_timer(turn, 'expires_at', now + turn.queue_timeout) end
  call('ZADD', KEY.line .. turn.session, turn.sequence, turn.id)
  call('ZADD', KEY.sessions, '+inf', turn.session)
  Line.advance(turn.session)
end

-- Why a waiting turn has not begun, unless its session or the workers are merely busy.
function Line.obstacle(turn)
  local session = Seats.read_session(turn.session)
  if not session then return nil end
  if session.worker then
    return Worker.is_silent(session.worker) and 'worker_lost', "its session's worker did not answer"
  end
  return not Seats.could_be_hosted(session, turn) and 'no_worker',
    'no worker could host its session'
end

local function end_turn(session, turn, reason)
  Seats.update_session(session, {turn = false, used_at = now})
  if not session.dialect or reason == 'session_gone' then return end
  -- An agent that exits or hangs without naming a conversation has been given a wrong flag, say.
  local is_stillborn = NEVER_BEGAN[reason] or turn.state ~= 'succeeded' and not session.job
    and session.dialect ~= 'shell' and turn.tries_setup
  local is_undone = is_stillborn and not session.job
  if turn.tries_setup then Setup.settle(session.key, not is_undone) end
  if not is_stillborn then
    Seats.update_session(session, {had_context = 1})
  elseif is_undone and call('HGET', KEY.session .. session.key, 'turns') == '1'
      and call('EXISTS', KEY.line .. session.key) == 0 then
    Seats.update_session(session, {dialect = false})  -- It has had no other set-up.
  end
end

-- For a turn or a host that has ended, or is being deleted.
function Line.leave(job, reason)
  local session = Seats.read_session(job.session or job.hosts)
  if not session then return end
  if job.hosts and session.job == job.id then
    Seats.update_session(session, {job = false, closing = false, ended = reason or 'exit_code'})
  elseif session.turn == job.id then
    end_turn(session, job, reason)
  end
  call('ZREM', KEY.line .. session.key, job.id)
  if reason == 'session_gone' then return end  -- It is about to join the line again.
  Line.advance(session.key)
  Line.seat_the_unplaced()
end

return Line
