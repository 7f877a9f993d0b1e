-- Notes whether a shell has processes in the background. While it has, it is not idle.
-- In:  the id of the shell's job, worker id, attempt, 1 or 0.
-- Out: nothing.

local host = Load.job(ARGV[1])
local session = Job.is_owned(host, ARGV[2], ARGV[3]) and host.hosts
  and Seats.read_session(host.hosts)
if not session or session.job ~= host.id then return end

-- The job's id, so that the mark never counts for a later process.
Seats.update_session(session, {background = ARGV[4] == '1' and host.id})
Line.advance(session.key)
