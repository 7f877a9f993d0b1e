-- Storing a worker's batch, readers' holds, and dropping the middle of long output.
--#include job

local MOST_TAIL_ENTRIES = 250000
local MOST_BEATS = 360
local ENTRY_OVERHEAD = 100

local function written(job)
  return (job.stdout or 0) + (job.stderr or 0)
end

local function set_hold(job, hold)
  hold.renewed_at = now
  call('HSET', KEY.holds .. job.id, hold.id, cjson.encode(hold))
end

-- Returns how far the slowest holder has read and how far the job may write; nil without holders.
local function read_holds(job)
  local slowest, limit
  for id, stored in pairs(read_hash(KEY.holds .. job.id) or {}) do
    local hold = cjson.decode(stored)
    -- Time in which nobody could reach Redis does not count against a reader.
    if now > hold.renewed_at + hold.timeout_ms
        and now > (call('HGET', KEY.contact, 'since') or 0) + hold.timeout_ms
        and now < (call('HGET', KEY.contact, 'last') or 0) + 3000 then
      ignore_memory_limit()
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
local function trim(job, tail_limit, slowest)
  local tail, freed = KEY.tail .. job.id, 0
  local count = call('LLEN', tail)
  while count > 0 do
    local number, from, size = call('LINDEX', tail, 0):match('(%d+) (%d+) (%d+)')
    if written(job) - from <= tail_limit and count <= MOST_TAIL_ENTRIES then break end
    if slowest and from + size > slowest then break end
    call('LPOP', tail)
    call('XDEL', KEY.events .. job.id, job.attempt .. '-' .. number)
    freed, count = freed + size + ENTRY_OVERHEAD, count - 1
  end
  if freed > 0 then
    save(job, {truncated = 1})
    add_size(job, -freed)
  end
end

-- Stores the batch that starts at ARGV[first]: its number, the attempt's stdout and stderr totals,
-- the tail's limit, whether the worker dropped output, then for each entry its number, shelf,
-- position in the output, header and data. A replayed batch changes nothing.
local function store_batch(job, first)
  local number = tonumber(ARGV[first])
  if number <= tonumber(job.number or 0) then return end
  local added = 0
  for i = first + 5, #ARGV, 5 do
    local entry, shelf, from, data = ARGV[i], ARGV[i + 1], ARGV[i + 2], ARGV[i + 4]
    add_entry(job, entry, ARGV[i + 3], data)
    added = added + #data + ENTRY_OVERHEAD
    if shelf == 'tail' then
      call('RPUSH', KEY.tail .. job.id, entry .. ' ' .. from .. ' ' .. #data)
    elseif shelf == 'beats' and call('RPUSH', KEY.beats .. job.id, entry) > MOST_BEATS then
      call('XDEL', KEY.events .. job.id, job.attempt .. '-' .. call('LPOP', KEY.beats .. job.id))
      added = added - ENTRY_OVERHEAD
    end
  end
  save(job, {number = number, stdout = ARGV[first + 1], stderr = ARGV[first + 2],
    tail_limit = ARGV[first + 3], truncated = ARGV[first + 4] == '1' and 1 or nil})
  add_size(job, added)
end

local function trim_to_limit(job)
  if job.tail_limit and call('EXISTS', KEY.tail .. job.id) == 1 then
    trim(job, tonumber(job.tail_limit), (read_holds(job)))
  end
end
