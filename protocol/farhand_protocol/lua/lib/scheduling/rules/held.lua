-- A job that `update --hold` has held stays out of its queue, even if RQ's tools put it in.
local Queue = require 'scheduling/queue'

return {
  job = function(job)
    if job.held then Queue.add(job) end
    return not job.held
  end,
}
