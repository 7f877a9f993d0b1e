-- Gives chunks their names in the store, before an upload writes them.
-- In:  the upload's id, the store's URL and fleet, a new token, and the chunks' digests.
-- Out: nil if the upload must begin again; else for each its token, or nil if it is stored.
if not Objects.may_write(ARGV[1], ARGV[2], ARGV[3]) then return nil end
local tokens = {}
for i = 5, #ARGV do
  if call('HEXISTS', KEY.chunks, ARGV[i]) == 0 then return nil end
  if call('HSETNX', KEY.objects, ARGV[i], ARGV[4]) == 1 then Usage.add(Objects.OVERHEAD) end
  local token, size = Objects.read(ARGV[i])
  tokens[i - 4] = not size and token
end
return tokens
