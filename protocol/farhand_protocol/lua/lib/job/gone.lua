-- The outcomes of jobs that went without `rm`. Without them, a batch whose failed job had been
-- evicted would pass for a success. Each is a short record, whose `gone` is 'evicted', 'expired',
-- or 'deleted' (from RQ). Jobs up to the sequence number `last` are its contemporaries.
local Archives = require 'storage/archives'
local Job = require 'job/record'

local Gone = {}

local FIELDS = {'id', 'sequence', 'state', 'reason', 'exit_code', 'signal', 'attempt', 'queue',
  'tags', 'user', 'worker', 'batch', 'shard', 'fingerprint', 'stdout', 'stderr', 'tree',
  'tree_digest', 'collects', 'submitted_at', 'started_at', 'finished_at',
  'collected', 'uncollected', 'kept', 'kept_on', 'kept_as'}
local LONGEST_COMMAND, OVERHEAD, PAGE = 256, 500, 200
-- Beside the budget, not in it, so that they can never shut new jobs out.
local SHARE_OF_BUDGET = 0.1

local function tags_of(record)
  local tags = {}
  for key, value in pairs(record.tags and cjson.decode(record.tags) or {}) do
    tags[#tags + 1] = key .. '=' .. value
  end
  return tags
end

function Gone.read(id)
  local json = call('HGET', KEY.gone, id)
  return json and cjson.decode(json), json
end

-- Whether forgetting it would change the answer about a tag, or let a skipped job run on a retry.
local function is_needed(record)
  local function count(index) return call('ZCOUNT', index, 0, record.last) end
  local has_failed = record.state ~= 'succeeded'
  for _, tag in ipairs(tags_of(record)) do
    if count(KEY.tag .. tag) > 0
        or has_failed and count(KEY.gone_with .. tag) > count(KEY.gone_failed .. tag) then
      return true
    end
  end
  return has_failed
    and call('ZCOUNT', KEY.state .. 'skipped', record.sequence + 1, record.last) > 0
end

-- Whether, for each of its tags, a newer record tells as much: of a failure, or of missing files.
local function is_redundant(record)
  local has_failed = record.state ~= 'succeeded'
  if not (has_failed or record.collected or record.kept) then return true end
  for _, tag in ipairs(tags_of(record)) do
    local id = call('ZREVRANGE', (has_failed and KEY.gone_failed or KEY.gone_with) .. tag, 0, 0)[1]
    local newest = id and id ~= record.id and Gone.read(id)
    if not (newest and (has_failed or newest.collected)) then return false end
  end
  return true
end

local function count_bytes(change)
  call('HINCRBY', KEY.upkeep, 'gone_bytes', change)
end

function Gone.forget(id)
  local record, json = Gone.read(id)
  if not record then return end
  ignore_memory_limit()
  for _, tag in ipairs(tags_of(record)) do
    call('ZREM', KEY.gone_with .. tag, id)
    call('ZREM', KEY.gone_failed .. tag, id)
  end
  Job.free_names(record)
  Archives.discard_kept(record)
  call('HDEL', KEY.gone, id)
  call('ZREM', KEY.gone_order, id)
  count_bytes(-OVERHEAD - #json)
end

-- Call this once the job has left its indexes. Returns the record, if one is worth keeping.
function Gone.remember(job, cause, ended_at)
  local record = {gone = cause, last = call('GET', KEY.sequence) or job.sequence,
    command = #(job.command or '') <= LONGEST_COMMAND and job.command or '[]',
    item = #(job.item or '') <= LONGEST_COMMAND and job.item or nil}
  for _, name in ipairs(FIELDS) do record[name] = job[name] end
  if Job.UNFINISHED[job.state] then
    record.state, record.reason, record.finished_at = 'lost', 'record_lost', now
  end
  if cause == 'evicted' then
    -- Otherwise its name would mean an older job, and its key would let it run a second time.
    record.name, record.idempotency_key = job.name, job.idempotency_key
  elseif cause == 'deleted' and not job.tags or cause == 'expired' and not is_needed(record) then
    return nil
  end
  local json = cjson.encode(record)
  call('HSET', KEY.gone, job.id, json)
  call('ZADD', KEY.gone_order, ended_at or now, job.id)
  for _, tag in ipairs(tags_of(record)) do
    call('ZADD', KEY.gone_with .. tag, job.sequence, job.id)
    if record.state ~= 'succeeded' then
      call('ZADD', KEY.gone_failed .. tag, job.sequence, job.id)
    end
  end
  count_bytes(OVERHEAD + #json)
  return record
end

-- Forgets those that are older than `keep`, or too many. Returns whether to call it again.
function Gone.forget_some(keep, budget)
  local oldest, forgotten = call('ZRANGE', KEY.gone_order, 0, PAGE - 1, 'WITHSCORES'), 0
  for i = 1, #oldest, 2 do
    local bytes = tonumber(call('HGET', KEY.upkeep, 'gone_bytes')) or 0
    local are_too_many = bytes > SHARE_OF_BUDGET * budget
    if not are_too_many and now - oldest[i + 1] < keep then break end
    local record = Gone.read(oldest[i])
    if record and not (are_too_many and is_redundant(record)) and is_needed(record) then
      call('ZADD', KEY.gone_order, are_too_many and now or now - 0.9 * keep, oldest[i])
    else
      call('ZREM', KEY.gone_order, oldest[i])
      Gone.forget(oldest[i])
      forgotten = forgotten + 1
    end
  end
  return forgotten > PAGE / 2
end

return Gone
