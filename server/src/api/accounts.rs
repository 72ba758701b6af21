//! The Auth service. Apply decides whether a change is allowed. Passwords are hashed and checked here, on the
//! blocking pool, so that they stay out of the log and bcrypt delays no other request.
//!
//! Requests are read as the log's messages, whose names are bytes: an account that etcd has stored under a
//! name that is not UTF-8 must keep working.

use std::sync::Arc;
use std::time::SystemTime;

use base64::prelude::*;
use bytes::Bytes;
use prost::Message;
use retcd_config::MemberConfig;
use retcd_core::{AuthStore, Caller, LoggedChange, PASSWORD_BYTES_MAX, request_text};
use retcd_formats::authpb::UserAddOptions;
use retcd_formats::etcdserverpb::{
    AuthRoleGetResponse, AuthStatusResponse, AuthenticateResponse, ResponseHeader,
};
use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_formats::logpb::{Login, Named, NamedRole, PasswordChange, PermissionGrant, UserAdd};
use retcd_formats::{Refusal, Release, wire};

use super::writes;
use crate::auth::{Authenticator, CallCredentials, CallingUser, TokenProvider};
use crate::grpc::{CallError, Code, GrpcReply, Result};
use crate::limits::BlockingPool;
use crate::runtime::MemberHandle;

const TOKEN_LETTERS: usize = 16;

pub struct AuthService {
    handle: MemberHandle,
    access: Authenticator,
    bcrypt_cost: u32,
    bcrypt: BlockingPool,
}

/// What a read of users or roles is answered from.
struct AuthRead {
    header: Option<ResponseHeader>,
    auth: Arc<AuthStore>,
    /// The caller.
    user: CallingUser,
}

impl AuthService {
    pub fn new(handle: &MemberHandle, access: &Authenticator, config: &MemberConfig) -> AuthService {
        AuthService {
            handle: handle.clone(),
            access: access.clone(),
            bcrypt_cost: config.bcrypt_cost as u32,
            bcrypt: BlockingPool::new(config),
        }
    }

    /// Proposes a change of users or roles in the caller's name. Apply checks the caller's permissions.
    pub async fn change(&self, who: &CallCredentials, request: AdminRequest) -> Result<GrpcReply> {
        let user = self.access.identify(who).await?;
        writes::propose_small(&self.handle, LoggedChange::Admin(request), user.caller())
            .await
            .map(GrpcReply::encoded)
    }

    pub async fn add_user(&self, who: &CallCredentials, mut request: UserAdd) -> Result<GrpcReply> {
        retcd_core::check_name(&request.name)?;
        // The options are decoded and encoded again, so that only what this member understands goes into the
        // log.
        let options = request.options.take().map(crate::grpc::decode::<UserAddOptions>).transpose()?;
        request.options = options.map(|options| options.encode_to_vec().into());
        if options.is_some_and(|options| options.no_password) {
            request.password.clear();
            request.hashed_password.clear();
        } else {
            self.hash_password(who, &mut request.password, &mut request.hashed_password).await?;
        }
        self.change(who, AdminRequest::UserAdd(request)).await
    }

    pub async fn change_password(
        &self,
        who: &CallCredentials,
        mut request: PasswordChange,
    ) -> Result<GrpcReply> {
        if !request.password.is_empty() {
            self.hash_password(who, &mut request.password, &mut request.hashed_password).await?;
        } else if !self.handle.state().cluster.effective_version().logs_hashed_passwords()
            && !request.hashed_password.is_empty()
        {
            return Err(CallError::new(
                Code::FailedPrecondition,
                "etcd 3.4 cannot take a hashed password; send the password itself",
            ));
        }
        self.change(who, AdminRequest::UserChangePassword(request)).await
    }

    pub async fn add_role(&self, who: &CallCredentials, request: Named) -> Result<GrpcReply> {
        retcd_core::check_name(&request.name)?;
        self.change(who, AdminRequest::RoleAdd(request)).await
    }

    pub async fn grant_permission(
        &self,
        who: &CallCredentials,
        request: PermissionGrant,
    ) -> Result<GrpcReply> {
        if self.handle.shared.peer_might_run(Release::has_old_go_sort) {
            self.handle.linearize().await?;
            self.access.require_root(who).await?;
            if self.handle.state().auth.depends_on_go_version(&request) {
                let cause = "etcdserver: this role has so many permissions with one key that etcd before 3.5.23 or \
                             3.6.5 might order them differently from this member; give this one to another role";
                return Err(CallError::new(Code::FailedPrecondition, cause));
            }
        }
        self.change(who, AdminRequest::RoleGrantPermission(request)).await
    }

    pub async fn log_in(&self, request: Login) -> Result<GrpcReply> {
        retcd_core::check_name(&request.name).map_err(|_| Refusal::AuthFailed)?;
        // Anyone can make a login wait here, so it keeps copies of its two fields instead of the whole
        // message. The password is cut to the length that bcrypt reads.
        let name = Bytes::copy_from_slice(&request.name);
        let password =
            Bytes::copy_from_slice(&request.password[..request.password.len().min(PASSWORD_BYTES_MAX)]);
        drop(request);
        let outcome = self.check_login(&name, password).await;
        if let Err(error @ CallError::Refused(Refusal::AuthFailed | Refusal::NoPasswordUser)) = &outcome {
            tracing::warn!(user = request_text::of_name(&name), %error, "invalid authentication was requested");
        }
        outcome
    }

    /// Verifies the password and logs the login. It starts again if the password changes in between.
    async fn check_login(&self, name: &Bytes, password: Bytes) -> Result<GrpcReply> {
        self.handle.linearize().await?;
        loop {
            let hash = self.handle.state().auth.password_hash(name)?;
            let checked = hash.clone();
            let password = password.clone();
            let is_correct =
                self.bcrypt.run(move || retcd_core::verify_password(&password, &checked)).await?;
            if !is_correct {
                tracing::info!("user-name" = request_text::of_name(name), "invalid password");
                return Err(Refusal::AuthFailed.into());
            }
            let simple_token = match self.access.tokens {
                TokenProvider::None => return Err(Refusal::AuthFailed.into()),
                TokenProvider::Simple => random_letters()?,
                TokenProvider::Signed(_) => String::new(),
            };
            let login = AdminRequest::Authenticate(Login {
                name: name.clone(),
                password: Bytes::new(),
                simple_token,
            });
            let answer =
                writes::propose_small(&self.handle, LoggedChange::Admin(login), Caller::default()).await?;
            // If the password has changed meanwhile, nobody may get a token for the old one.
            let auth = Arc::clone(&self.handle.state().auth);
            if auth.password_hash(name)? == hash {
                return self.with_token(answer, name, auth.revision()).await;
            }
        }
    }

    pub async fn status(&self, who: &CallCredentials) -> Result<GrpcReply> {
        let AuthRead { header, auth, .. } = self.read(who).await?;
        Ok(GrpcReply::of(&AuthStatusResponse {
            header,
            enabled: auth.is_enabled(),
            auth_revision: auth.revision(),
        }))
    }

    pub async fn user(&self, who: &CallCredentials, request: Named) -> Result<GrpcReply> {
        let AuthRead { header, auth, user } = self.read(who).await?;
        if user.caller().name != request.name {
            auth.permit_admin(user.caller())?;
        }
        Ok(list_of_names(header, auth.roles_of(&request.name)?))
    }

    pub async fn users(&self, who: &CallCredentials) -> Result<GrpcReply> {
        let AuthRead { header, auth, user } = self.read(who).await?;
        auth.permit_admin(user.caller())?;
        Ok(list_of_names(header, &auth.user_names()))
    }

    pub async fn role(&self, who: &CallCredentials, request: NamedRole) -> Result<GrpcReply> {
        let AuthRead { header, auth, user } = self.read(who).await?;
        if !auth.roles_of(user.caller().name).is_ok_and(|roles| roles.contains(&request.role)) {
            auth.permit_admin(user.caller())?;
        }
        Ok(GrpcReply::of(&AuthRoleGetResponse { header, perm: auth.permissions_of(&request.role)? }))
    }

    pub async fn roles(&self, who: &CallCredentials) -> Result<GrpcReply> {
        let AuthRead { header, auth, user } = self.read(who).await?;
        auth.permit_admin(user.caller())?;
        Ok(list_of_names(header, &auth.role_names()))
    }

    /// Adds a signed token to the answer of a login. A simple token is in the answer already.
    async fn with_token(&self, answer: Vec<u8>, name: &[u8], auth_revision: u64) -> Result<GrpcReply> {
        let TokenProvider::Signed(jwt) = self.access.tokens.clone() else {
            return Ok(GrpcReply::encoded(answer));
        };
        // A token is JSON, in which a name that is not UTF-8 would turn into that of another user.
        let name = String::from_utf8(name.to_vec()).map_err(|_| {
            let cause = "etcdserver: a signed token cannot hold a name that is not UTF-8; use simple tokens";
            CallError::new(Code::FailedPrecondition, cause)
        })?;
        let token = self.bcrypt.run(move || jwt.issue(&name, auth_revision, SystemTime::now())).await?;
        let token = token.map_err(|cause| CallError::new(Code::Unknown, cause))?;
        // Concatenating two encoded protobuf messages merges their fields.
        Ok(GrpcReply::encoded(
            [answer, AuthenticateResponse { header: None, token }.encode_to_vec()].concat(),
        ))
    }

    /// Begins a linearizable read of users or roles. etcd sends these reads through the log instead. This
    /// gives the same answer, and also works beside etcd 3.4, which lacks one of those log entries.
    async fn read(&self, who: &CallCredentials) -> Result<AuthRead> {
        self.handle.linearize().await?;
        let user = self.access.identify(who).await?;
        let state = self.handle.state();
        let header = Some(self.handle.shared.header_fields().header(state.view.revision()));
        Ok(AuthRead { header, auth: Arc::clone(&state.auth), user })
    }

    /// Replaces `password` with its bcrypt hash in `hashed`, unless the cluster's version needs it in clear.
    async fn hash_password(
        &self,
        who: &CallCredentials,
        password: &mut Bytes,
        hashed: &mut Bytes,
    ) -> Result<()> {
        if password.len() > PASSWORD_BYTES_MAX {
            return Err(CallError::new(Code::Unknown, "bcrypt: password length exceeds 72 bytes"));
        }
        // Apply checks the permission again. This check keeps an unauthorised caller from making bcrypt run.
        self.handle.linearize().await?;
        self.access.require_root(who).await?;
        if !self.handle.state().cluster.effective_version().logs_hashed_passwords() {
            tracing::warn!(
                "a password goes into the log in clear, as etcd 3.4 needs; --etcd-version=3.5 ends that"
            );
            hashed.clear();
            return Ok(());
        }
        let password = std::mem::take(password);
        let cost = self.bcrypt_cost;
        let salt = random_bytes()?;
        let hash = self.bcrypt.run(move || retcd_core::hash_password(&password, cost, salt)).await?;
        *hashed = BASE64_STANDARD.encode(hash).into();
        Ok(())
    }
}

/// Encodes a header and a list of names, which is the form of the responses to UserGet, UserList and
/// RoleList.
fn list_of_names(header: Option<ResponseHeader>, names: &[Bytes]) -> GrpcReply {
    let mut response = Vec::new();
    wire::put_encoded(&mut response, 1, &header.unwrap_or_default().encode_to_vec());
    for name in names {
        wire::put_encoded(&mut response, 2, name);
    }
    GrpcReply::encoded(response)
}

fn random_letters() -> Result<String> {
    let mut letters = String::new();
    while letters.len() < TOKEN_LETTERS {
        letters.extend(random_bytes::<128>()?.into_iter().filter(u8::is_ascii_alphabetic).map(char::from));
    }
    letters.truncate(TOKEN_LETTERS);
    Ok(letters)
}

fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| CallError::new(Code::Internal, format_args!("no randomness: {error}")))?;
    Ok(bytes)
}
