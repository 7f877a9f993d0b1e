-- Stores what an agent's turn came to, and what its session needs in order to resume.
-- In:  job id, worker id, attempt, the answer as JSON, the id of the conversation that its
--      process has begun or resumed or '', its total cost or ''.
-- Out: nothing.

local job, answer, agent_id, cost = Job.read(ARGV[1]), ARGV[4], ARGV[5], ARGV[6]
if not Job.is_owned(job, ARGV[2], ARGV[3]) then return end

if call('HSETNX', KEY.turn .. job.id, 'answer', answer) == 1 then Job.add_size(job, #answer) end
local session = Seats.read_session(job.session)
if session and session.dialect and session.turn == job.id and agent_id ~= '' then
  Seats.update_session(session, {agent_id = agent_id, cost = cost ~= '' and cost})
  Setup.confirm(job)
end
