//! The `auth`, `user` and `role` commands. They print what etcdctl prints, in each of its formats.

use std::os::unix::ffi::OsStrExt;

use clap::{Subcommand, ValueEnum};
use retcd_client::pb::permission::Type;
use retcd_client::pb::{AuthRoleAddResponse, Permission, ResponseHeader};
use retcd_client::{self as client, Client, Refusal};
use retcd_core::ROOT;
use retcd_formats::prefix_end;

use super::Context;
use super::args::KeyArgs;
use super::print::{self, OutputBuffer, Printer};
use super::terminal::{ask_password, piped_password};
use crate::quote::Quoted;
use crate::{Exit, Result};

/// Turns logins on and off
#[derive(Subcommand)]
pub(super) enum Auth {
    /// Makes every client log in. It needs the user root, and gives that the role root
    Enable,
    /// Lets everyone do everything
    Disable,
    /// Prints whether logins are needed
    Status,
}

/// Manages users
#[derive(Subcommand)]
pub(super) enum User {
    /// Makes a user
    Add {
        /// NAME, or NAME:PASSWORD
        name: String,
        /// The password, which lets the name hold a colon
        #[arg(long, value_name = "PASSWORD")]
        new_user_password: Option<String>,
        /// Let the user log in only by certificate
        #[arg(long)]
        no_password: bool,
        /// If false, read the password from standard input, once
        #[arg(long, default_value = "true")]
        interactive: bool,
    },
    /// Deletes a user
    Delete { name: String },
    /// Prints a user's roles
    Get {
        name: String,
        /// Print each role's permissions
        #[arg(long)]
        detail: bool,
    },
    /// Prints the names of all users
    List,
    /// Changes a user's password
    Passwd {
        name: String,
        /// If false, read the password from standard input, once
        #[arg(long, default_value = "true")]
        interactive: bool,
    },
    /// Gives a user a role
    GrantRole { name: String, role: String },
    /// Takes a role from a user
    RevokeRole { name: String, role: String },
}

/// Manages roles and their permissions
#[derive(Subcommand)]
pub(super) enum Role {
    /// Makes a role
    Add { role: String },
    /// Deletes a role
    Delete { role: String },
    /// Prints a role's permissions
    Get { role: String },
    /// Prints the names of all roles
    List,
    /// Lets a role read or write some keys
    GrantPermission {
        role: String,
        #[arg(ignore_case = true)]
        access: PermissionArg,
        #[command(flatten)]
        keys: KeyArgs,
    },
    /// Takes back what was granted for exactly these keys
    RevokePermission {
        role: String,
        #[command(flatten)]
        keys: KeyArgs,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum PermissionArg {
    Read,
    Write,
    Readwrite,
}

impl Auth {
    pub async fn run(self, context: &Context) -> Result {
        let client = context.client()?;
        match self {
            Auth::Enable => {
                enable(&client).await?;
                print::line("Authentication Enabled")
            }
            Auth::Disable => {
                client.auth_disable().await?;
                print::line("Authentication Disabled")
            }
            Auth::Status => {
                let status = client.auth_status().await?;
                let text = format!(
                    "Authentication Status: {}\nAuthRevision: {}",
                    status.enabled, status.auth_revision
                );
                context.printer.show().line(text).message("etcdserverpb.AuthStatusResponse", &status).end()
            }
        }
    }
}

impl User {
    pub async fn run(self, context: &Context) -> Result {
        let client = context.client()?;
        let printer = context.printer;
        let (header, outcome) = match self {
            User::Add { name, new_user_password, no_password, interactive } => {
                let (name, password) = if no_password {
                    (name.as_str(), None)
                } else {
                    let (name, password) = new_credentials(&name, new_user_password, interactive)?;
                    (name, Some(password))
                };
                let added = client.user_add(name, password.as_deref()).await?;
                (added.header, format!("User {name} created"))
            }
            User::Delete { name } => {
                let deleted = client.user_delete(&name).await?;
                (deleted.header, format!("User {name} deleted"))
            }
            User::Passwd { name, interactive } => {
                let password = new_password(&name, interactive)?;
                let changed = client.user_change_password(&name, &password).await?;
                (changed.header, "Password updated".into())
            }
            User::GrantRole { name, role } => {
                let granted = client.user_grant_role(&name, &role).await?;
                (granted.header, format!("Role {role} is granted to user {name}"))
            }
            User::RevokeRole { name, role } => {
                let revoked = client.user_revoke_role(&name, &role).await?;
                (revoked.header, format!("Role {role} is revoked from user {name}"))
            }
            User::Get { name, detail } => return show_user(&client, printer, &name, detail).await,
            User::List => {
                let list = client.user_list().await?;
                let show = printer.show().simple(|out| out.lines(&list.users));
                return show.message("etcdserverpb.AuthUserListResponse", &list).end();
            }
        };
        show_done(printer, header, outcome.as_bytes())
    }
}

impl Role {
    pub async fn run(self, context: &Context) -> Result {
        let client = context.client()?;
        let printer = context.printer;
        let (header, outcome) = match self {
            Role::Add { role } => {
                let added = client.role_add(&role).await?;
                (added.header, format!("Role {role} created").into_bytes())
            }
            Role::Delete { role } => {
                let deleted = client.role_delete(&role).await?;
                (deleted.header, format!("Role {role} deleted").into_bytes())
            }
            Role::GrantPermission { role, access, keys } => {
                let access = match access {
                    PermissionArg::Read => Type::Read,
                    PermissionArg::Write => Type::Write,
                    PermissionArg::Readwrite => Type::Readwrite,
                };
                let granted = client.role_grant_permission(&role, access, permitted(&keys)?).await?;
                (granted.header, format!("Role {role} updated").into_bytes())
            }
            Role::RevokePermission { role, keys } => {
                let (_, end) = permitted(&keys)?.into_bounds();
                let kind = if end.is_empty() { "key" } else { "range" };
                let before = format!("Permission of {kind} ");
                let after = format!(" is revoked from role {role}");
                let outcome =
                    [before.as_bytes(), &interval(keys.start().as_bytes(), &end), after.as_bytes()].concat();
                let revoked = client.role_revoke_permission(&role, permitted(&keys)?).await?;
                (revoked.header, outcome)
            }
            Role::Get { role } => return show_role(&client, printer, &role).await,
            Role::List => {
                let list = client.role_list().await?;
                let fields = |out: &mut OutputBuffer| {
                    out.header(list.header);
                    let names: String =
                        list.roles.iter().map(|role| format!(" {}", Quoted(role.as_bytes()))).collect();
                    out.line(format_args!("\"Roles\" :{names}"));
                };
                let show = printer.show().simple(|out| out.lines(&list.roles));
                return show.fields(fields).message("etcdserverpb.AuthRoleListResponse", &list).end();
            }
        };
        show_done(printer, header, &outcome)
    }
}

/// Enables auth. If the user root lacks the role root, this creates and grants the role, and tries again.
async fn enable(client: &Client) -> client::Result<()> {
    match client.auth_enable().await {
        Err(error) if error.refusal() == Some(Refusal::RootRoleMissing) => {}
        outcome => return outcome.map(drop),
    }
    if let Err(error) = client.role_add(ROOT).await
        && error.refusal() != Some(Refusal::RoleExists)
    {
        return Err(error);
    }
    client.user_grant_role(ROOT, ROOT).await?;
    client.auth_enable().await.map(drop)
}

/// The name and password for `user add`. The password comes from the flag, else from a `NAME:PASSWORD`
/// argument, else from standard input.
fn new_credentials(argument: &str, flag: Option<String>, interactive: bool) -> Result<(&str, String)> {
    if let Some(password) = flag.filter(|given| !given.is_empty()) {
        return Ok((argument, password));
    }
    match argument.split_once(':') {
        Some(("", _)) => Err(Exit::BadArguments.because("empty user name is not allowed")),
        Some((name, password)) => Ok((name, password.into())),
        None => Ok((argument, new_password(argument, interactive)?)),
    }
}

fn new_password(name: &str, interactive: bool) -> Result<String> {
    if !interactive {
        return piped_password();
    }
    let password = ask_password(&format!("Password of {name}: "))?;
    if password.is_empty() {
        return Err(Exit::BadArguments.because("empty password"));
    }
    let repeated = ask_password(&format!("Type password of {name} again for confirmation: "))?;
    if repeated != password {
        return Err(Exit::BadArguments.because("given passwords are different"));
    }
    Ok(password)
}

/// The range that a permission covers. No key is empty, so an empty start becomes the lowest key, `\0`.
fn permitted(keys: &KeyArgs) -> Result<client::Keys> {
    let (start, end) = keys.select()?.into_bounds();
    Ok(client::Keys::between(if start.is_empty() { b"\0" } else { &start[..] }, end))
}

/// Prints the result of a change to a user or a role. Every such response holds only a header, so one message
/// type serves for all.
fn show_done(printer: Printer, header: Option<ResponseHeader>, outcome: &[u8]) -> Result {
    let show = printer.show().simple(|out| out.raw_line(&[outcome])).header_fields(header);
    show.message("etcdserverpb.AuthRoleAddResponse", &AuthRoleAddResponse { header }).end()
}

async fn show_user(client: &Client, printer: Printer, name: &str, in_detail: bool) -> Result {
    let user = client.user_get(name).await?;
    if !in_detail {
        let roles: String = user.roles.iter().map(|role| format!(" {role}")).collect();
        let show = printer.show().line(format_args!("User: {name}\nRoles:{roles}"));
        return show.message("etcdserverpb.AuthUserGetResponse", &user).end();
    }
    print::line(format_args!("User: {name}"))?;
    for role in &user.roles {
        print::line("")?;
        show_role(client, printer, role).await?;
    }
    Ok(())
}

async fn show_role(client: &Client, printer: Printer, role: &str) -> Result {
    let answer = client.role_get(role).await?;
    let simple = |out: &mut OutputBuffer| {
        out.line(format_args!("Role {role}"));
        let everything =
            [Permission { perm_type: Type::Readwrite.into(), key: "".into(), range_end: "\0".into() }];
        let granted = if role == ROOT && answer.perm.is_empty() { &everything[..] } else { &answer.perm };
        for (heading, excluded) in [("KV Read:", Type::Write), ("KV Write:", Type::Read)] {
            out.line(heading);
            for Permission { key, range_end, .. } in
                granted.iter().filter(|grant| grant.perm_type() != excluded)
            {
                let is_prefix = !key.is_empty() && *range_end == prefix_end(key);
                let note = if is_prefix { [b" (prefix ", &key[..], b")"].concat() } else { Vec::new() };
                out.raw_line(&[b"\t", &interval(key, range_end), &note]);
            }
        }
    };
    let fields = |out: &mut OutputBuffer| {
        out.header(answer.header);
        for grant in &answer.perm {
            out.field("PermType", format_args!(" {}", grant.perm_type().as_str_name()));
            out.text_field("Key", &grant.key);
            out.text_field("RangeEnd", &grant.range_end);
        }
    };
    printer.show().simple(simple).fields(fields).message("etcdserverpb.AuthRoleGetResponse", &answer).end()
}

/// A key or a range of keys in etcdctl's notation, such as `[a, b)`.
fn interval(start: &[u8], end: &[u8]) -> Vec<u8> {
    match end {
        [] => start.to_vec(),
        [0] => [b"[", start, b", <open ended>"].concat(),
        _ => [b"[", start, b", ", end, b")"].concat(),
    }
}
