-- The worker offers all that the job needs. Whether that is free is for pick.lua to weigh.
local Amounts = require 'scheduling/amounts'

return {
  ever = function(worker, shape)
    return Amounts.fit(shape.needs, Amounts.parse(worker.offers))
  end,
}
