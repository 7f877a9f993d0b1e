-- Ends a job that Redis has as a worker's, but that the worker does not run. Redis can forget a
-- finish in a failover, and nobody would ever end that job.
-- In:  worker id, the number of the last claim that it has had answered, job id.
-- Out: nothing.

if (tonumber(redis.pcall('HGET', KEY.job .. ARGV[3], 'claim')) or 0) <= tonumber(ARGV[2]) then
  Lease.lose(ARGV[1], ARGV[3], {state = 'lost', reason = 'record_lost',
    message = 'its worker no longer runs it, and Redis has no outcome for it'})
end
