-- The outcomes of jobs that went without `rm`. Without them, a batch whose failed job had been
-- evicted would pass for a success. Each is a short record, whose `gone` is 'evicted', 'expired',
-- or 'deleted' (from RQ). Jobs up to the sequence number `last` are its contemporaries.

local FIELDS = {'id', 'sequence', 'state', 'reason', 'exit_code', 'signal', 'attempt', 'queue',
  'tags', 'user', 'worker', 'batch', 'shard', 'fingerprint', 'stdout', 'stderr', 'tree',
  'tree_digest', 'collects', 'submitted_at', 'started_at', 'finished_at',
  'collected', 'uncollected', 'kept', 'kept_on', 'kept_as'}
local LONGEST_COMMAND, OVERHEAD = 256, 500

function Gone.read(id)
  local json = call('HGET', KEY.gone, id)
  return json and cjson.decode(json), json
end

function Gone.forget(id)
  local json = call('HGET', KEY.gone, id)
  call('ZREM', KEY.gone_order, id)
  if call('HDEL', KEY.gone, id) == 0 then return end
  call('HINCRBY', KEY.upkeep, 'gone_bytes', -OVERHEAD - #json)
  local record = cjson.decode(json)  -- Only now, so that a spoilt one goes too.
  for _, tag in ipairs(Job.tags(record)) do
    call('ZREM', KEY.gone_with .. tag, id)
    call('ZREM', KEY.gone_failed .. tag, id)
  end
  Job.free_names(record)
  Archives.discard_kept(record)
end

function Gone.remember(job, cause)
  local record = {gone = cause, last = call('GET', KEY.sequence) or job.sequence,
    command = #(job.command or '') <= LONGEST_COMMAND and job.command or '[]',
    item = #(job.item or '') <= LONGEST_COMMAND and job.item or nil}
  for _, name in ipairs(FIELDS) do record[name] = job[name] end
  if Job.UNFINISHED[job.state] then
    record.state, record.reason, record.finished_at = 'lost', 'record_lost', now
  end
  -- Otherwise its name would mean an older job, and its key would let it run a second time.
  if cause == 'evicted' then record.name, record.idempotency_key = job.name, job.idempotency_key end
  local json = cjson.encode(record)
  call('HSET', KEY.gone, job.id, json)
  call('ZADD', KEY.gone_order, call('ZSCORE', KEY.ended, job.id) or NOW, job.id)
  for _, tag in ipairs(Job.tags(record)) do
    call('ZADD', KEY.gone_with .. tag, job.sequence, job.id)
    if record.state ~= 'succeeded' then
      call('ZADD', KEY.gone_failed .. tag, job.sequence, job.id)
    end
  end
  call('HINCRBY', KEY.upkeep, 'gone_bytes', OVERHEAD + #json)
end
