-- Records that an upload has written chunks to the store.
-- In:  the upload's id, the store's URL and fleet, and each chunk's digest, token and size.
-- Out: 1, or nil if the upload must begin again.
local is_valid = Objects.may_write(ARGV[1], ARGV[2], ARGV[3])
for i = 4, #ARGV, 3 do
  local token, size = Objects.read(ARGV[i])
  if token ~= ARGV[i + 1] then
    is_valid = false
    call('ZADD', KEY.garbage, NOW, ARGV[i] .. '.' .. ARGV[i + 1])
  elseif is_valid and not size then
    Objects.confirm(ARGV[i], token, ARGV[i + 2])
  end
end
return is_valid and 1
