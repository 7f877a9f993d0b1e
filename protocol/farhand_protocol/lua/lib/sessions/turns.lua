-- A turn's way into its session: at its submit, and at its claim.

-- Returns nil if the session takes the turn; else why not, and a detail.
function Turns.refuse(record, given)
  local key, setup, data = record.session, given.setup, given.process
  local session = Seats.read_session(key) or {}
  if not session.dialect and data == '' then return {'undefined', ''} end
  if session.dialect and (session.dialect == 'shell') ~= (setup.dialect == 'shell') then
    return {'dialect', session.dialect}
  end
  if setup.require_context and session.dialect and data ~= '' and setup.setup ~= session.setup
      and not record.keep_context and call('HEXISTS', KEY.session .. key, 'had_context') == 1 then
    return {'other_setup', ''}
  end
  if session.dialect and data ~= '' and not (setup.if_new or record.fresh)
      and Setup.drops_sandbox(record) then
    return {'sandboxed', ''}
  end
  if session.agent_id and data ~= '' and record.keep_context
      and (setup.dialect ~= session.dialect or Setup.enters_other_sandbox(record, session)) then
    return {'elsewhere', ''}
  end
  local ahead = setup.if_idle and (session.turn or call('ZRANGE', KEY.line .. key, 0, 0)[1])
  if ahead then return {'busy', ahead} end
  if not record.workspace and (data == '' or setup.if_new) then
    record.workspace = session.workspace or nil
  end
  given.session = session.dialect and session
end

-- Completes the record of a turn that has yet to be created. A new set-up waits with the turn, so
-- that the turns ahead of it still run under the old one.
function Turns.note_setup(id, record, given)
  local setup, session, changes = given.setup, given.session or {}, {used_at = NOW}
  -- A session keeps its limits, so that a turn which names only its key obeys them too.
  record.limits = record.limits or session.limits or nil
  changes.limits, changes.max_cost = record.limits, setup.max_cost ~= 0 and setup.max_cost
  if not given.session or given.process ~= '' and not setup.if_new then
    record.setup = setup.setup
    write_hash(KEY.turn .. id, {dialect = setup.dialect, setup = setup.setup, data = given.process,
      command = setup.command, idle_expiry = setup.idle_expiry, queue = record.queue,
      route = record.route, needs = record.needs, workspace = record.workspace})
    if not given.session then Setup.take_from_turn(record.session, id) end
  else
    local own = {idle_expiry = setup.idle_expiry, queue = record.queue, route = record.route}
    for _, name in ipairs(setup.amends or {}) do changes[name] = own[name] end
    record.queue = changes.queue or session.queue
    record.route = changes.route or session.route or nil
  end
  session.key = record.session
  Seats.update_session(session, changes)
end

-- A command's own --resume or --session-id must not lead a fresh turn back to what it has used.
local function repeats_command(key, turn)
  local had_context, command = unpack(call('HMGET', KEY.session .. key, 'had_context', 'command'))
  return had_context and (not turn.setup or call('HGET', KEY.turn .. turn.id, 'command') == command)
end

local function create_host(session, turn, afresh)
  local id = redis.sha1hex(turn.id .. ':' .. turn.attempt):sub(1, 12)
  local data, command, needs =
    unpack(call('HMGET', KEY.session .. session.key, 'data', 'command', 'needs'))
  local host = Job.create(id,
    {queue = turn.queue, route = turn.route, command = command, hosts = session.key,
      afresh = afresh and 1 or nil, fresh = turn.fresh, needs = needs or nil,
      user = turn.user, workspace = turn.workspace}, #data)
  Job.set_state(host, 'waiting', {})
  Rq.create(host, data, 'session ' .. session.key)
  return host
end

local function can_host(worker, session, turn)
  return not (worker.draining or worker.is_broken) and Worker.serves(worker, turn)
    and call('ZCARD', KEY.hosted .. worker.id)
      < tonumber(call('HGET', KEY.worker .. worker.id, 'sessions'))
    and Worker.left_after(worker, Seats.needs(session, turn))
    and Workspace.allows(turn.workspace and Workspace.read(turn.workspace), worker)
end

-- Only the scheduler's offer starts a process, or takes a unit of a limit that others may wait for.
local function take(worker, session, turn, is_offered, start)
  local key = session.key
  -- A turn that was ahead of this one may have given the session a workspace, or limits.
  local workspace = Seats.workspace(session, turn)
  if workspace and not turn.workspace then Job.set_workspace(turn, workspace) end
  if not turn.limits and session.limits then Job.save(turn, {limits = session.limits}) end
  local is_due = not session.job and is_offered and can_host(worker, session, turn)
    or session.job and session.worker == worker.id and not worker.draining
      and not Seats.needs_restart(session, turn)
  local has_units = not turn.limits
    or Limits.have_room(turn.limits) and (is_offered or not Changes.is_contested())
  if is_offered and not (is_due and has_units or worker.draining or worker.is_broken) then
    Claim.note_refused_offer(turn)
  end
  if not is_due then return Line.advance(key, session, turn) end
  if not has_units then return Seats.set_waiting(session, turn.id) end

  local afresh = turn.fresh and repeats_command(key, turn)
  if turn.setup and turn.setup ~= session.setup then Setup.set_aside(key, turn) end
  if Seats.drops_context(session, turn) then
    call('HDEL', KEY.session .. key, 'agent_id', 'cost')
    if turn.fresh then call('HDEL', KEY.session .. key, 'had_context') end
  end
  if turn.setup then
    Setup.take_from_turn(key, turn.id)
    call('DEL', KEY.turn .. turn.id)
    Job.unset(turn, 'setup')
  end
  local host = not session.job and create_host(session, turn, afresh)
  if turn.fresh then Folder.discard(key) end
  if host and not turn.workspace then Folder.note(key, host, worker) end
  local number = call('HINCRBY', KEY.session .. key, 'turns', '1')
  Seats.set_waiting(session, false)
  Seats.update_session(session, {turn = turn.id, job = host and host.id or session.job,
    worker = worker.id, home = worker.name, [string.format('turn %d', number)] = turn.id})
  local forgotten = number - RULE.REMEMBERED_TURNS
  if forgotten > 0 then call('HDEL', KEY.session .. key, 'turn ' .. forgotten) end
  call('ZREM', KEY.line .. key, turn.id)
  Rq.undefer(turn)
  if host then
    Seats.score(session, '+inf')
    start(worker, host)
  end
  start(worker, turn)
end

-- Calls `start` with the session's next turn if that may begin, and first with any new host.
function Turns.take(worker, key, is_offered, start)
  local id = call('ZRANGE', KEY.line .. key, '0', '0')[1]
  memo.data_of = id
  local turn, session = id and Load.job(id), Faults.insist(id or '', Seats.read_session, key)
  if is_offered then Changes.note('session', key) end
  if not session then return end
  if session.turn or session.closing then  -- Only a spoilt record also says that a turn waits.
    local is_refused = is_offered and session.waits and turn
    return is_refused and Faults.contain(id, Claim.note_refused_offer, turn)
  end
  if not (turn and turn.state == 'waiting') then return Line.advance(key) end
  Faults.contain(id, take, worker, session, turn, is_offered, start)
end

-- What a worker needs to know of the session of a job that it has claimed, as JSON.
function Turns.describe_seat(job)
  local key = job.session or job.hosts
  local host, turn, had_context, agent_id, cost, spent, max_cost, ended, folder, old_setup =
    unpack(call('HMGET', KEY.session .. key, 'job', 'turn', 'had_context', 'agent_id', 'cost',
      'spent', 'max_cost', 'ended', 'folder', 'old setup'))
  if job.id ~= host and job.id ~= turn then return '' end  -- RQ has requeued it.
  return cjson.encode({key = key, ended = job.hosts and ended or nil, host = host or '',
    had_context = had_context or nil,
    agent_id = agent_id or nil, cost = cost or nil, afresh = job.afresh, fresh = job.fresh,
    spent = spent or nil, max_cost = max_cost or nil, folder = folder or nil,
    is_new_setup = old_setup and true or nil})
end
