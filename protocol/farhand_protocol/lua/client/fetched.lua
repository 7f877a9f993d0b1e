-- Notes that someone has written a job's collected files, so the job may be evicted again.
-- In:  job id, the archive that was written.
-- Out: nothing.
local id = ARGV[1]
if call('HGET', KEY.job .. id, 'files') ~= ARGV[2] then return end

ignore_memory_limit()
call('HSET', KEY.job .. id, 'fetched', 1)
local ended_at = call('ZSCORE', KEY.unfetched, id)
if ended_at then
  call('ZREM', KEY.unfetched, id)
  call('ZADD', KEY.ended, ended_at, id)
end
