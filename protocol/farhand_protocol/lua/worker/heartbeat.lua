-- Extends a worker's lease.
-- In:  worker id, its lease in ms, its machine's use of CPU and of memory in percent.
-- Out: 'unknown' if it must register, 'vacant' if there is no scheduler, else nil.
local key = KEY.worker .. ARGV[1]
Lease.note_contact()
if call('EXISTS', key) == 0 then return 'unknown' end
call('ZADD', KEY.leases, string.format('%d', now + ARGV[2]), ARGV[1])
call('HSET', key, 'renewed_at', NOW, 'spared', '0',
  'cpu_percent', ARGV[3], 'memory_percent', ARGV[4])
return call('EXISTS', KEY.scheduler) == 0 and 'vacant'
