-- All of RQ's bookkeeping: its hashes, queues and registries.
-- Entries in its registries are scored +inf, so that RQ's own clean-up leaves them alone.

local LANE_KEY = RQ.queue .. QUEUE_PREFIX
local RESULT_TYPE = {finished = 1, failed = 2, stopped = 3}

-- The present in the one format that RQ parses. Redis's Lua has no os.date.
local formatted_second, formatted
local function format_now()
  if clock[1] ~= formatted_second then
    local floor, second = math.floor, clock[1] % 86400
    -- Count from 1 March 2000, so that a leap day is the last day of its year.
    local day = floor(clock[1] / 86400) - 11017
    local century = floor((4 * day + 3) / 146097)
    day = day - floor(146097 * century / 4)
    local year = floor((4 * day + 3) / 1461)
    day = day - floor(1461 * year / 4)
    local month = floor((5 * day + 2) / 153)
    day = day - floor((153 * month + 2) / 5)
    formatted_second, formatted = clock[1], string.format('%04d-%02d-%02dT%02d:%02d:%02d.',
      2000 + 100 * century + year + floor(month / 10), (month + 2) % 12 + 1, day + 1,
      floor(second / 3600), floor(second / 60) % 60, second % 60)
  end
  memo.date = memo.date or formatted .. ('00000' .. clock[2]):sub(-6) .. 'Z'
  return memo.date
end

-- Lanes. Each is one RQ queue, and RQ's set of queues lists them.

function Rq.entry_of(job)
  return job.route and job.queue .. '@' .. job.route or job.queue
end

local function queue_of(job)
  return QUEUE_PREFIX .. Rq.entry_of(job)
end

function Rq.add_lane(lane)
  call('SADD', RQ.queues, LANE_KEY .. lane)
end

function Rq.remove_lane_if_unused(lane)
  local queue = QUEUE_PREFIX .. lane
  if call('EXISTS', RQ.queue .. queue, RQ.started .. queue, RQ.finished .. queue,
      RQ.failed .. queue, RQ.canceled .. queue, RQ.scheduled .. queue, RQ.deferred .. queue,
      RQ.queue_workers .. queue) == 0 then
    call('SREM', RQ.queues, RQ.queue .. queue)
  end
end

function Rq.count_queued(lane)
  return call('LLEN', LANE_KEY .. lane)
end

function Rq.queued_ids(lane, first, last)
  return call('LRANGE', LANE_KEY .. lane, first, last)
end

function Rq.pop(lane)
  return select(2, Faults.try(call, 'LPOP', LANE_KEY .. lane))
end

function Rq.unschedule(job)
  call('ZREM', RQ.scheduled .. queue_of(job), job.id)
end

-- Reading jobs.

function Rq.exists(id)
  return call('EXISTS', RQ.job .. id) == 1
end

function Rq.status(id)
  return call('HGET', RQ.job .. id, 'status')
end

function Rq.data(id)
  return memo.data_of == id and memo.data or call('HGET', RQ.job .. id, 'data') or ''
end

-- Returns a job's status and lane, or nil if it is not Farhand's.
function Rq.locate(id)
  -- An id that a user typed may name one of RQ's keys that is no hash.
  -- A claim sets `memo.data_of`, so that the job's data is read in the same command.
  local fields = redis.pcall('HMGET', RQ.job .. id, 'status', 'origin',
    memo.data_of == id and 'data' or 'status')
  if fields.err and not fields.err:find('WRONGTYPE') then error(fields) end
  local status, origin = fields[1], fields[2]
  if memo.data_of == id then memo.data = fields[3] end
  if not (status and origin and origin:sub(1, #QUEUE_PREFIX) == QUEUE_PREFIX) then return nil end
  return status, origin:sub(#QUEUE_PREFIX + 1)
end

-- For a job that plain RQ enqueued: its retries, its size, and when it is due if it is scheduled.
function Rq.describe(id, lane)
  local key, due = RQ.job .. id, call('ZSCORE', RQ.scheduled .. QUEUE_PREFIX .. lane, id)
  return (call('HGET', key, 'retries_left') or ''):match('^%d%d?%d?%d?%d?%d?$'),
    call('HSTRLEN', key, 'data') + call('HSTRLEN', key, 'description'),
    due and math.floor(math.max(math.min(due * 1000, 9e12), 0))
end

function Rq.allows_failed_parents(id)
  return call('HGET', RQ.job .. id, 'allow_dependency_failures') == '1'
end

-- The set of the jobs that wait for this one.
function Rq.dependents_key(id)
  return RQ.job .. id .. ':dependents'
end

-- The set of the parents that it still waits for.
function Rq.dependencies_key(id)
  return RQ.job .. ':' .. id .. ':dependencies'
end

function Rq.add_key_types(types, id)
  types[Rq.dependents_key(id)], types[Rq.dependencies_key(id)] = 'set', 'set'
  types[RQ.executions .. id], types[RQ.results .. id] = 'zset', 'stream'
  return types
end

-- A job's life.

-- `Rq.push` writes a job that goes straight to its lane, which saves a command.
function Rq.create(job, data, description, is_pushed_next)
  memo.new = {'data', data, 'description', description, 'created_at', format_now(), 'timeout', '-1'}
  if is_pushed_next then return end
  call('HSET', RQ.job .. job.id, 'origin', queue_of(job), unpack(memo.new))
  memo.new = nil
end

-- Returns the length of its lane.
function Rq.push(job, at_front)
  local new = memo.new or {}
  memo.new = nil
  call('HSET', RQ.job .. job.id, 'status', 'queued', 'enqueued_at', format_now(),
    'origin', QUEUE_PREFIX .. job.lane, unpack(new))
  return call(at_front and 'LPUSH' or 'RPUSH', LANE_KEY .. job.lane, job.id)
end

-- Returns by how many bytes it has grown.
function Rq.replace_data(id, data)
  local growth = #data - call('HSTRLEN', RQ.job .. id, 'data')
  call('HSET', RQ.job .. id, 'data', data)
  return growth
end

-- A parent that is no job. It has no origin, so nothing takes it for one.
function Rq.create_stand_in(id)
  call('HSET', RQ.job .. id, 'status', 'deferred')
end

function Rq.set_parents(job, parents)
  call('SADD', Rq.dependencies_key(job.id), unpack(parents))
  call('HSET', RQ.job .. job.id, 'dependency_ids', cjson.encode(parents),
    'dependency_id', parents[1], 'allow_dependency_failures', job.after and 0 or 1)
end

local function wait_in(job, status, score)
  call('HSET', RQ.job .. job.id, 'status', status, 'origin', queue_of(job))
  call('ZADD', RQ[status] .. queue_of(job), score, job.id)
  Rq.add_lane(Rq.entry_of(job))
end

function Rq.defer(job)
  wait_in(job, 'deferred', '+inf')
end

function Rq.schedule(job)
  wait_in(job, 'scheduled', job.due_at / 1000)
end

function Rq.undefer(job)
  call('ZREM', RQ.deferred .. queue_of(job), job.id)
end

-- `lane` is out of date if RQ's tools have queued the job since, so RQ's `origin` decides.
function Rq.unqueue(job, from_back)
  job.lane = select(2, Rq.locate(job.id)) or job.lane or Rq.entry_of(job)
  call('LREM', LANE_KEY .. job.lane, from_back and -1 or 1, job.id)
  call('ZREM', RQ.canceled .. QUEUE_PREFIX .. job.lane, job.id)  -- From Job.cancel().
end

function Rq.start(job)
  local started, queue = format_now(), queue_of(job)
  if job.adopted then call('PERSIST', RQ.job .. job.id) end  -- RQ's `ttl` is for queued jobs.
  if job.route then Rq.add_lane(Rq.entry_of(job)) end
  call('HSET', RQ.job .. job.id, 'status', 'started', 'worker_name', job.owner, 'origin', queue,
    'started_at', started)
  call('ZADD', RQ.started .. queue, '+inf', job.id .. ':' .. job.attempt)
end

-- An attempt gets an execution only if it lasts until a heartbeat: see store/presence.py.
function Rq.end_execution(job)
  local execution = job.id .. ':' .. job.attempt
  call('ZREM', RQ.started .. queue_of(job), execution)
  if not job.execution then return end
  call('SREM', RQ.worker .. job.owner .. ':executions', execution)
  call('DEL', RQ.execution .. execution, RQ.executions .. job.id)
end

local function final_status(job)
  if job.state == 'succeeded' then return 'finished' end
  if job.state == 'skipped' or job.reason == 'canceled' then return 'canceled' end
  if job.state == 'killed' then return job.started_at and 'stopped' or 'canceled' end
  return 'failed'
end

function Rq.finish(job)
  local status, key, queue = final_status(job), RQ.job .. job.id, queue_of(job)
  call('HSET', key, 'status', status, 'ended_at', format_now())
  if status ~= 'finished' then
    call('HSET', key, 'origin', queue, 'exc_info', job.state .. ': ' .. (job.message or job.signal
      or job.exit_code and 'exit code ' .. job.exit_code or job.reason or ''))
    Rq.add_lane(Rq.entry_of(job))
  end
  -- Job.cancel() may have come just as the command ended by itself.
  if job.kill then call('ZREM', RQ.canceled .. queue, job.id) end
  call('ZADD', RQ[status == 'stopped' and 'failed' or status] .. queue, '+inf', job.id)
  -- A result costs 4 KB, so only a job that RQ enqueued gets one. MA== is the exit code 0.
  if job.adopted and RESULT_TYPE[status] then
    local value = status == 'finished' and {'return_value', 'MA=='} or {}
    call('XADD', RQ.results .. job.id, 'MAXLEN', 10, '*',
      'type', RESULT_TYPE[status], unpack(value))
  end
end

function Rq.reopen(job)
  call('HDEL', RQ.job .. job.id, 'exc_info', 'ended_at')
  for _, registry in ipairs({RQ.finished, RQ.failed, RQ.canceled}) do
    call('ZREM', registry .. queue_of(job), job.id)
  end
end

function Rq.delete(job)
  Rq.reopen(job)
  call('DEL', RQ.job .. job.id, RQ.results .. job.id, Rq.dependencies_key(job.id))
end

-- Workers.

function Rq.unregister_worker(worker_id, queues)
  local key = RQ.worker .. worker_id
  for _, queue in ipairs(queues) do call('SREM', RQ.queue_workers .. QUEUE_PREFIX .. queue, key) end
  call('SREM', RQ.workers, key)
  call('DEL', key, key .. ':executions')
end
