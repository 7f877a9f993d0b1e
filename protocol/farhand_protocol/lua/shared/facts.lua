-- Reads what the scheduler decides by.
-- In:  subjects, as lib/queues/facts.lua lists them.
-- Out: {the time, their facts}.
return {now, Facts.read(ARGV)}
