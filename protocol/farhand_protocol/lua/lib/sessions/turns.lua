-- A turn's way into its session: at its submit, and at its claim.
local Amounts = require 'scheduling/amounts'
local Faults = require 'job/faults'
local Flow = require 'scheduling/flow'
local Folder = require 'sessions/folder'
local Job = require 'job/record'
local Limits = require 'scheduling/limits'
local Line = require 'sessions/line'
local Load = require 'job/load'
local Order = require 'scheduling/order'
local Rq = require 'job/rq'
local Seats = require 'sessions/seats'
local Setup = require 'sessions/setup'

local Turns = {}

-- How many of its latest turns a session can list.
Turns.REMEMBERED = 1000

-- Returns nil if the session takes the turn; else why not, and a detail.
function Turns.refuse(record, setup, data)
  local key = record.session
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
  local ahead = session.turn or call('ZRANGE', KEY.line .. key, 0, 0)[1]
  if setup.if_idle and ahead then return {'busy', ahead} end
end

-- Completes the record of a turn that has yet to be created. A new set-up waits with the turn, so
-- that the turns ahead of it still run under the old one.
function Turns.note_setup(id, record, setup, data)
  local session = KEY.session .. record.session
  local is_new = call('HEXISTS', session, 'dialect') == 0
  -- A session keeps its limits, so that a turn which names only its key obeys them too.
  record.limits = record.limits or call('HGET', session, 'limits') or nil
  if record.limits then call('HSET', session, 'limits', record.limits) end
  if setup.max_cost then call('HSET', session, 'max_cost', setup.max_cost) end
  if setup.max_cost == 0 then call('HDEL', session, 'max_cost') end
  if is_new or data ~= '' and not setup.if_new then
    record.setup = setup.setup
    write_hash(KEY.turn .. id, {dialect = setup.dialect, setup = setup.setup, data = data,
      command = setup.command, idle_expiry = setup.idle_expiry, queue = record.queue,
      route = record.route, needs = record.needs, workspace = record.workspace})
    if is_new then Setup.take_from_turn(record.session, id) end
  else
    local given = {idle_expiry = setup.idle_expiry, queue = record.queue, route = record.route}
    for _, name in ipairs(setup.amends or {}) do call('HSET', session, name, given[name]) end
    local queue, route = unpack(call('HMGET', session, 'queue', 'route'))
    record.queue, record.route = queue, route or nil
  end
  call('HSET', session, 'used_at', now)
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
  local host = Job.create(id, 'waiting',
    {queue = turn.queue, route = turn.route, command = command, hosts = session.key,
      afresh = afresh and 1 or nil, fresh = turn.fresh, needs = needs or nil,
      user = turn.user, workspace = turn.workspace}, #data)
  Rq.create(host, data, 'session ' .. session.key)
  return host
end

-- Whether the turn must wait for a limit, or its new process for room, which is then held for it
-- unless jobs of a higher priority wait.
local function must_wait(worker, session, turn)
  if turn.limits and not Limits.allow(worker, turn.limits) then return true end
  local needs = session.job and '' or Seats.needs(session, turn)
  if needs == '' or Amounts.fit(needs, Amounts.spare(worker)) then return false end
  if Flow.level_of(turn) <= (Order.first_level(turn.queue) or math.huge) then
    Amounts.reserve(worker, needs, 1)
  end
  return true
end

-- Returns the jobs for the worker to start: none, a turn, or a new host and its turn.
local function take(worker, key)
  local session, turn = Seats.read_session(key), Line.first(key)
  if turn then turn = Load.job(turn.id) end
  -- A turn that was ahead of this one may have given the session a workspace.
  local workspace = session and turn and Seats.workspace(session, turn)
  if workspace and not turn.workspace then Job.save(turn, {workspace = workspace}) end
  local is_due = session and session.worker == worker.id and not session.turn
    and not session.closing and turn and turn.state == 'waiting' and not worker.draining
    and not (session.job and Seats.needs_restart(session, turn))
    and (session.job or Seats.can_host(worker, session, turn))
  if not is_due then
    Line.advance(key)
    return {}
  end
  if not turn.limits and session.limits then Job.save(turn, {limits = session.limits}) end
  if must_wait(worker, session, turn) then
    if not session.job and Seats.has_better(worker, session, turn) then
      Seats.leave_seat(session)
      Line.advance(key)
      return {}
    end
    call('SADD', KEY.ready .. worker.id, key)
    return {}
  end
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
  Seats.update_session(session,
    {turn = turn.id, job = host and host.id or session.job, home = worker.name})
  local number = call('HINCRBY', KEY.session .. key, 'turns', 1)
  call('HSET', KEY.session .. key, 'turn ' .. number, turn.id)
  if number > Turns.REMEMBERED then
    call('HDEL', KEY.session .. key, 'turn ' .. number - Turns.REMEMBERED)
  end
  call('ZREM', KEY.line .. key, turn.id)
  Rq.undefer(turn)
  return host and {host, turn} or {turn}
end

-- Calls `start` with the next turn of each of these sessions, and with any new host.
function Turns.take_all(worker, keys, start)
  local ranks = {}
  for _, key in ipairs(#keys > 1 and keys or {}) do
    local _, turn = Faults.try(function() return Line.first(key) end)
    ranks[key] = turn and Line.rank(turn) or 0
  end
  table.sort(keys, function(a, b) return ranks[a] < ranks[b] end)
  for _, key in ipairs(keys) do
    call('SREM', KEY.ready .. worker.id, key)
    Faults.contain(call('ZRANGE', KEY.line .. key, 0, 0)[1] or '', function()
      for _, job in ipairs(take(worker, key)) do start(job) end
    end)
  end
end

-- What a worker needs to know of the session of a job that it has claimed, as JSON.
function Turns.describe_seat(job)
  local key = job.session or job.hosts
  local host, turn, had_context, agent_id, cost, spent, max_cost = unpack(call('HMGET',
    KEY.session .. key, 'job', 'turn', 'had_context', 'agent_id', 'cost', 'spent', 'max_cost'))
  if job.id ~= host and job.id ~= turn then return '' end  -- RQ has requeued it.
  local ended = job.hosts and call('HGET', KEY.session .. key, 'ended') or nil
  local folder, old_setup = unpack(call('HMGET', KEY.session .. key, 'folder', 'old setup'))
  return cjson.encode({ended = ended, host = host or '', had_context = had_context or nil,
    agent_id = agent_id or nil, cost = cost or nil, afresh = job.afresh, fresh = job.fresh,
    spent = spent or nil, max_cost = max_cost or nil, folder = folder or nil,
    is_new_setup = old_setup and true or nil})
end

return Turns
