-- Storing a worker's batch, readers' holds, and dropping the middle of long output.

function Output.is_tight()
  return Usage.total() > RULE.TIGHT * Usage.budget()
end

-- What an entry costs Redis. Only a full one fills its allocation.
local function entry_cost(size)
  return 150 + math.floor(size * (size < 65000 and 1.25 or 1.01))
end

function Output.written(job)
  return (job.stdout or 0) + (job.stderr or 0)
end

function Output.set_hold(job, hold)
  hold.renewed_at = NOW
  call('HSET', KEY.holds .. job.id, hold.id, cjson.encode(hold))
end

local function read_hold(json)
  local hold = cjson.decode(json)
  for _, name in ipairs({'window', 'timeout_ms', 'attempt', 'position', 'renewed_at'}) do
    hold[name] = hold[name] + 0
  end
  return hold
end

-- Drops those that cannot be read.
function Output.stored_holds(job)
  local holds = read_hash(KEY.holds .. job.id) or {}
  for id, stored in pairs(holds) do
    local is_read, hold = pcall(read_hold, stored)
    holds[id] = is_read and hold or nil
    if not is_read then
      Repair.note_contained('hold', 'job ' .. Repair.quote(job.id) .. ': a hold cannot be read')
      call('HDEL', KEY.holds .. job.id, id)
    end
  end
  return holds
end

-- Returns how far the slowest holder has read and how far the job may write; nil without holders.
function Output.read_holds(job)
  local slowest, limit
  for id, hold in pairs(Output.stored_holds(job)) do
    -- A pause, or a time in which nobody could reach Redis, does not count against a reader.
    if now > math.max(hold.renewed_at, job.resumed_at or 0) + hold.timeout_ms
        and job.state ~= 'paused'
        and now > (call('HGET', KEY.contact, 'since') or 0) + hold.timeout_ms
        and now < (call('HGET', KEY.contact, 'last') or 0) + 3000 then
      call('HDEL', KEY.holds .. job.id, id)
    else
      local position = hold.attempt == tonumber(job.attempt) and hold.position or 0
      slowest = math.min(slowest or position, position)
      limit = math.min(limit or math.huge, position + hold.window)
    end
  end
  return slowest, limit
end

-- Drops the oldest entries of the tail until it fits, but none that a holder has yet to read.
function Output.trim(job, tail_limit, slowest)
  local tail, freed = KEY.tail .. job.id, 0
  local count = call('LLEN', tail)
  while count > 0 do
    local number, from, size = call('LINDEX', tail, 0):match('(%d+) (%d+) (%d+)')
    if Output.written(job) - from <= tail_limit and count <= RULE.MOST_TAIL_ENTRIES then break end
    if slowest and from + size > slowest then break end
    call('LPOP', tail)
    call('XDEL', KEY.events .. job.id, job.attempt .. '-' .. number)
    freed, count = freed + entry_cost(tonumber(size)), count - 1
  end
  if freed > 0 then
    Job.save(job, {truncated = 1})
    Job.add_size(job, -freed)
  end
end

-- Stores the batch that starts at args[first]: its number, the attempt's stdout and stderr totals,
-- the tail's limit, whether the worker dropped output, then for each entry its number, section,
-- position in the output, header and data. A replayed batch changes nothing.
function Output.store_batch(job, args, first)
  if tonumber(args[first]) <= tonumber(job.number or 0) then return end
  local added = 0
  local has_short_head = args[first + 1] + args[first + 2] > RULE.SMALLEST_WINDOW
    and Output.is_tight()
  for i = first + 5, #args, 5 do
    local entry, section, from, data = args[i], args[i + 1], args[i + 2], args[i + 4]
    Job.add_entry(job, entry, args[i + 3], data)
    added = added + entry_cost(#data)
    if section == 'head' and has_short_head and tonumber(from) >= RULE.SMALLEST_WINDOW then
      section = 'tail'
    end
    if section == 'agent' then
      added = added + #args[i + 3]
    elseif section == 'tail' then
      call('RPUSH', KEY.tail .. job.id, entry .. ' ' .. from .. ' ' .. #data)
    elseif section ~= 'head' and call('RPUSH', KEY.beats .. job.id, entry) > RULE.MOST_BEATS then
      call('XDEL', KEY.events .. job.id, job.attempt .. '-' .. call('LPOP', KEY.beats .. job.id))
      added = added - entry_cost(0)
    end
    if section == 'beats' then Job.save(job, {activity = cjson.decode(args[i + 3]).activity}) end
    if section == 'notice' then Job.save(job, {notices = (job.notices or 0) + 1}) end
    if section == 'paused' then Job.set_state(job, 'paused', {}) end
    if section == 'resumed' then Job.set_state(job, 'running', {resumed_at = now}) end
  end
  Job.save(job, {number = args[first], stdout = args[first + 1], stderr = args[first + 2],
    tail_limit = args[first + 3], truncated = args[first + 4] == '1' and 1 or nil,
    size = string.format('%d', job.size + added)})
  Usage.add(added)
end

local function excess()
  return Usage.total() - Usage.budget()
end

-- Past the budget, what earlier attempts printed goes before anything of this one.
function Output.trim_earlier_attempts(job, slowest)
  if not job.oldest_tail or slowest == 0 then return end  -- A holder may still be reading them.
  local attempt, over, freed = tonumber(job.oldest_tail), excess(), 0
  for _ = 1, 1000 do
    if freed >= over or attempt >= tonumber(job.attempt) then break end
    local oldest = call('LPOP', Job.earlier_tail(job, attempt)) or ''
    local number, size = oldest:match('(%d+) %d+ (%d+)')
    if number then
      call('XDEL', KEY.events .. job.id, attempt .. '-' .. number)
      freed = freed + entry_cost(tonumber(size))
    else
      attempt = attempt + 1
    end
  end
  if over > 0 then Job.save(job, {oldest_tail = attempt}) end
  Job.add_size(job, -freed)
end

-- The job's own limit, less whatever all of Farhand's data is over its budget.
function Output.tail_allowance(job)
  local limit = tonumber(job.tail_limit or 0)
  if Output.written(job) <= RULE.SMALLEST_TAIL then return limit end
  local over = excess()
  local oldest = over > 0 and call('LINDEX', KEY.tail .. job.id, 0)
  if not oldest then return limit end
  return math.min(limit, math.max(Output.written(job) - oldest:match(' (%d+)') - over,
    RULE.SMALLEST_TAIL))
end

function Output.trim_to_limit(job)
  if job.tail_limit and call('EXISTS', KEY.tail .. job.id) == 1 then
    Output.trim(job, Output.tail_allowance(job), (Output.read_holds(job)))
  end
end

-- For an ended job whose reader may have vanished.
function Output.drop_stale_holds(id)
  local job = call('EXISTS', KEY.holds .. id) == 1 and Job.read(id)
  if job and not job.owner and not Job.has_followers(job) then
    Faults.contain(id, Output.read_holds, job)
    Faults.contain(id, Output.trim_to_limit, job)
  end
end

local RECORD_COST = 4000

-- For a job that has just ended. Few batches of little output are not worth a look.
function Output.move_later(job)
  local may_be_large = Output.written(job) >= RULE.WORTH_MOVING or job.session
    or tonumber(job.number or 0) > 4 or tonumber(job.attempt) > 1
  if may_be_large and Objects.has_store() then call('ZADD', KEY.unmoved, NOW, job.id) end
end

-- Replaces an ended job's entries by this archive of them. `index` is for store/job_entries.py.
function Output.move_to_store(id, archive, index)
  local job = Job.read(id)
  local oldest_tail = tonumber(job.oldest_tail or job.attempt)
  -- The record stays, with the spec.
  local rest = RECORD_COST + select(2, Rq.describe(id, '')) + #(job.command or '')
    + #(job.probe or '') + #index
  local growth = math.min(rest - job.size, 0)
  if not Archives.use(archive) then return end
  Archives.release(job.output)
  Job.save(job, {output = archive})
  Job.unset(job, 'oldest_tail')
  Job.add_size(job, growth)
  call('SET', KEY.moved .. id, index)
  -- Another producer may wait for the last entry with XREAD.
  local last = job.adopted and call('XREVRANGE', KEY.events .. id, '+', '-', 'COUNT', 1)[1]
  call('DEL', KEY.events .. id, KEY.tail .. id, KEY.beats .. id)
  if last then call('XADD', KEY.events .. id, last[1], unpack(last[2])) end
  for attempt = oldest_tail, job.attempt - 1 do call('DEL', Job.earlier_tail(job, attempt)) end
end
