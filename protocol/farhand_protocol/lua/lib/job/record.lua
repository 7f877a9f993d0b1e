-- A job's record: Farhand's own fields, beside RQ's hash. In Lua it is a table with an `id`.

Job.UNFINISHED = {waiting = true, queued = true, running = true, paused = true}

-- What a job costs Redis apart from its spec and its output, in bytes.
local JOB_OVERHEAD = 4000

function Job.read(id)
  -- Naming so many fields gives the table its full size at once, which is faster than growing it.
  return read_hash(KEY.job .. id, {id = id, state = nil, attempt = nil, sequence = nil, size = nil,
    queue = nil, command = nil, user = nil, lane = nil, owner = nil, claim = nil, worker = nil,
    host = nil, workdir = nil, submitted_at = nil, started_at = nil, finished_at = nil})
end

function Job.save(job, fields)
  write_hash(KEY.job .. job.id, fields)
  for name, value in pairs(fields) do job[name] = value end
end

function Job.unset(job, ...)
  call('HDEL', KEY.job .. job.id, ...)
  for _, name in ipairs({...}) do job[name] = nil end
end

-- Saves `fields` too. For a job from `Job.create`, it stores the whole record.
function Job.set_state(job, state, fields)
  local id, old = job.id, job.state
  if old and old ~= state then call('ZREM', KEY.state .. old, id) end
  call('ZADD', KEY.state .. state, job.sequence, id)
  fields.state = state
  for name, value in pairs(fields) do job[name] = value end
  job.id = nil
  write_hash(KEY.job .. id, old and fields or job)
  job.id = id
end

-- The fence. Whoever fails it may write nothing to the job.
function Job.is_owned(job, worker_id, attempt)
  return job ~= nil and job.owner == worker_id and tonumber(job.attempt) == tonumber(attempt)
end

function Job.retries_left(job)
  return (job.retries or 0) - (job.retried or 0)
end

function Job.free_names(job)
  if job.name then call('ZREM', KEY.name .. job.name, job.id) end
  if job.idempotency_key then call('HDEL', KEY.idempotency, job.idempotency_key) end
end

-- Each as `key=value`.
function Job.tags(job)
  local tags = {}
  for key, value in pairs(job.tags and cjson.decode(job.tags) or tags) do
    tags[#tags + 1] = key .. '=' .. value
  end
  return tags
end

local function workspace_index(name)
  return KEY.tag .. RULE.WORKSPACE_TAG .. '=' .. name
end

-- For a job that was created without one.
function Job.set_workspace(job, name)
  Job.save(job, {workspace = name})
  call('ZADD', workspace_index(name), job.sequence, job.id)
end

function Job.index_keys(job)
  local keys = Job.tags(job)
  for i, tag in ipairs(keys) do keys[i] = KEY.tag .. tag end
  for _, parent in ipairs(job.files_of and cjson.decode(job.files_of) or {}) do
    keys[#keys + 1] = KEY.needed_by .. parent
  end
  if job.workspace then keys[#keys + 1] = workspace_index(job.workspace) end
  return keys
end

-- Makes a job of these fields. Its record is stored when it is given its first state.
function Job.create(id, job, spec_size)
  local size = JOB_OVERHEAD + spec_size + #(job.command or '')
  job.id, job.attempt, job.submitted_at, job.size = id, '1', NOW, string.format('%d', size)
  job.sequence = string.format('%d', call('INCR', KEY.sequence))
  Usage.add(size)
  call('ZADD', KEY.ids, '0', id)
  if job.name then call('ZADD', KEY.name .. job.name, job.sequence, id) end
  if job.tags or job.files_of or job.workspace then
    for _, key in ipairs(Job.index_keys(job)) do call('ZADD', key, job.sequence, id) end
  end
  if job.sequence == '1' then call('SET', KEY.format, FORMAT_VERSION, 'NX') end
  return job
end

function Job.add_size(job, bytes)
  if bytes == 0 then return end
  job.size = call('HINCRBY', KEY.job .. job.id, 'size', string.format('%d', bytes))
  Usage.add(bytes)
end

function Job.leave_scope(job)
  if not job.scope then return end
  call('ZREM', KEY.scope .. job.scope, job.id)
  if call('EXISTS', KEY.scope .. job.scope) == 0 then call('ZREM', KEY.scopes, job.scope) end
  Job.unset(job, 'scope', 'scope_lease')
end

function Job.earlier_tail(job, attempt)
  return KEY.tail .. job.id .. ':' .. attempt
end

function Job.add_entry(job, number, header, data)
  -- A stream that refuses the entry may be why the job was set aside, and it must still end.
  local add = job.set_aside and redis.pcall or call
  add('XADD', KEY.events .. job.id, job.attempt .. '-' .. number,
    'time', NOW, 'event', header, 'data', data or '')
end

function Job.has_followers(job)
  return call('PUBSUB', 'NUMSUB', KEY.news .. job.id)[2] > 0
end

-- Wakes followers, and if the job has `settled` something, waiters too, perhaps with a `report`.
function Job.announce(job, settled, report)
  call('PUBLISH', KEY.news .. job.id, '')
  if settled then call('PUBLISH', KEY.settled .. job.id, report or '') end
end
