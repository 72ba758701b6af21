ctl auth status
ctl auth enable
ctl user add root:secret
ctl user add root:again
ctl user add :secret
ctl user add a:b --new-user-password c
ctl user add certified --no-password
echo secret | ctl user add piped --interactive=false
printf 'secret\nsecret\n' | ctl user add asked
printf 'secret\nother\n' | ctl user passwd asked
echo changed | ctl user passwd piped --interactive=false
ctl user list
ctl role list
ctl role add r
ctl role grant-permission r read k
ctl role grant-permission r WRITE k/ --prefix
ctl role grant-permission r readwrite m p
ctl role grant-permission r read x --from-key
ctl role grant-permission r read '' --prefix
ctl role grant-permission r execute k
ctl role grant-permission r read a b --prefix
ctl role grant-permission r read
ctl role get r
ctl role get missing
ctl user grant-role piped r
ctl user get piped
ctl user get piped --detail
ctl auth enable
ctl get k
ctl get k --user piped:changed
ctl get k --user a:b --password c
ctl get k --user root:wrong
echo secret | ctl get k --user root
ctl put k 1 --user piped:changed
ctl watch k --user asked:secret
ctl role get root --user root:secret
ctl role list --user root:secret
ctl auth status --user root:secret
~ctl endpoint health --user asked:secret
ctl auth disable --user root:secret
ctl get k --user root:ignored
ctl role revoke-permission r k
ctl role revoke-permission r k/ --prefix
ctl role revoke-permission r '' --from-key
ctl role revoke-permission r nothing
ctl user revoke-role piped r
ctl role delete r
ctl role delete root
for name in root a:b certified piped asked; do ctl user delete $name; done
