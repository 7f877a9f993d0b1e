-- Reaps a dead worker, obeys timers, and reads a page of what has changed.
-- In:  the scheduler's token, its next token, and its lease in ms.
-- Out: nil if it is not the scheduler; else {the time, ms until it should call again or -1,
--      the count of `contested` or 0, 1 if more has changed, the facts}.
local PAGE = 128

if call('GET', KEY.scheduler) ~= ARGV[1] then return nil end
call('SET', KEY.scheduler, ARGV[2], 'PX', ARGV[3])
local due_in = Lease.reap() and 0 or Load.due_jobs() or -1
memo.is_contested, memo.wakes = false, false  -- It need not wake itself.
Changes.publish()
local subjects = call('SPOP', KEY.changed, PAGE)
local has_more = #subjects == PAGE and 1 or 0
memo.changed = nil
return {now, due_in, tonumber(call('GET', KEY.contested)) or 0, has_more, Facts.read(subjects)}
