-- Reads the stored fields that the scheduler decides by. store/facts.py takes them apart.

local KNOWN_JOBS = 16

-- Each returns nil for a subject that has gone. It may add the workspaces that it names to `more`.
local readers = {}

function readers.worker(id)
  local fields = call('HMGET', KEY.worker .. id, 'name', 'queues', 'all_labels', 'offers', 'disk',
    'data', 'slots', 'sessions', 'lease', 'keep', 'most', 'renewed_at', 'draining',
    'problem', 'free_slots', 'free', 'offered_at')
  return fields[1] and {fields, call('HVALS', KEY.owned .. id),
    (fields[17] or '') ~= '' and call('LRANGE', KEY.ready .. id, '0', '-1') or {}}
end

function readers.hosting(id)
  return {call('SCARD', KEY.on_disk .. (call('HGET', KEY.worker .. id, 'disk') or '')),
    call('ZRANGE', KEY.hosted .. id, '0', '-1', 'WITHSCORES')}
end

function readers.lane(lane, more)
  local ids = Rq.queued_ids(lane, '0', KNOWN_JOBS - 1)
  if not ids[1] then return lane:find('~lane=', 1, true) and Rq.remove_lane_if_unused(lane) end
  local first = redis.pcall('HMGET', KEY.job .. ids[1], 'user', 'batch', 'tags', 'sequence',
    'priority', 'front', 'needs', 'limits', 'avoid', 'workspace')
  if first[10] then more[#more + 1] = 'workspace ' .. first[10] end
  return {#ids < KNOWN_JOBS and #ids or Rq.count_queued(lane),
    ids[2] and call('ZMSCORE', KEY.state .. 'queued', unpack(ids)) or {first[4]},
    Lanes.owner_of({user = first[1], batch = first[2], tags = first[3]}), {unpack(first, 5, 10)}}
end

function readers.limit(name)
  local most = tonumber(call('HGET', KEY.limits, name))
  return most and {most, call('SCARD', KEY.holders .. name)}
end

function readers.workspace(name)
  local space = Workspace.read(name)
  if not space then return nil end
  space.holder = space.disk and call('HGET', KEY.disks, space.disk) or nil
  space.worker_id, space.env = Workspace.worker_id(space), nil
  if space.worker_id then
    space.worker, space.data = unpack(call('HMGET', KEY.worker .. space.worker_id, 'name', 'data'))
    space.data = space.data or nil
  end
  space.seen_at = not space.holder and call('HGET', KEY.disks_seen, space.disk or '') or nil
  return cjson.encode(space)
end

function readers.session(key, more)
  local session = Seats.read_session(key)
  local turn = session and session.waits and Line.first(key)
  if not turn then return nil end
  local workspace = Seats.workspace(session, turn) or ''
  if workspace ~= '' then more[#more + 1] = 'workspace ' .. workspace end
  return {turn.sequence, turn.priority or '0', turn.queue, turn.route or '',
    Seats.needs(session, turn), turn.limits or session.limits or '', workspace,
    Seats.is_bound_home(session, turn) and session.home or '', session.worker or '',
    Seats.needs_restart(session, turn) and 1 or 0, session.hostable and 1 or 0}
end

-- Returns each subject and then its facts. What cannot be read counts as gone.
function Facts.read(subjects)
  local facts = {}
  for _, subject in ipairs(subjects) do
    local kind, name = subject:match('^(%a*) ?(.*)$')
    local found = readers[kind] and select(2, Faults.try(readers[kind], name, subjects))
    facts[#facts + 1] = subject
    facts[#facts + 1] = found or false
  end
  return facts
end
