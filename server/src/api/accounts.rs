//! The Auth service. Changes are judged in apply. Passwords are hashed and checked here, on threads of
//! their own, so that they reach neither the log nor anyone else's request.

use std::sync::Arc;
use std::time::SystemTime;

use base64::prelude::*;
use prost::Message;
use retcd_config::Config;
use retcd_core::{Auth, Caller, PASSWORD_BYTES_MAX};
use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::{
    AuthRoleAddRequest, AuthRoleGetRequest, AuthRoleGetResponse, AuthRoleListResponse, AuthStatusResponse,
    AuthUserAddRequest, AuthUserChangePasswordRequest, AuthUserGetRequest, AuthUserGetResponse,
    AuthUserListResponse, AuthenticateRequest, AuthenticateResponse, ResponseHeader,
};
use retcd_formats::logpb::Login;
use retcd_formats::logpb::logged_request::Admin;

use super::access::User;
use super::{Access, Credentials, Tokens};
use crate::grpc::{Code, Failure, Reply, Result};
use crate::node::{Change, Node};
use crate::resources::Aside;

const TOKEN_LETTERS: usize = 16;

pub struct Accounts {
    node: Node,
    access: Access,
    bcrypt_cost: u32,
    bcrypt: Aside,
}

impl Accounts {
    pub fn new(node: &Node, access: &Access, config: &Config) -> Accounts {
        let (bcrypt_cost, bcrypt) = (config.bcrypt_cost as u32, Aside::new(config));
        Accounts { node: node.clone(), access: access.clone(), bcrypt_cost, bcrypt }
    }

    pub async fn change(&self, who: &Credentials, request: Admin) -> Result<Reply> {
        let user = self.access.identify(who).await?;
        Ok(Reply::encoded(self.node.propose(Change::Admin(request), user.caller()).await?))
    }

    pub async fn add_user(&self, who: &Credentials, mut request: AuthUserAddRequest) -> Result<Reply> {
        retcd_core::check_name(&request.name)?;
        match request.options.is_some_and(|options| options.no_password) {
            true => request.password.clear(),
            false => self.hash(who, &mut request.password, &mut request.hashed_password).await?,
        }
        self.change(who, Admin::UserAdd(request)).await
    }

    pub async fn change_password(
        &self,
        who: &Credentials,
        mut request: AuthUserChangePasswordRequest,
    ) -> Result<Reply> {
        if !request.password.is_empty() {
            self.hash(who, &mut request.password, &mut request.hashed_password).await?;
        } else if !self.node.state().cluster.rules().logs_hashed_passwords()
            && !request.hashed_password.is_empty()
        {
            return Err(Failure::new(
                Code::FailedPrecondition,
                "etcd 3.4 cannot take a hashed password; send the password itself",
            ));
        }
        self.change(who, Admin::UserChangePassword(request)).await
    }

    pub async fn add_role(&self, who: &Credentials, request: AuthRoleAddRequest) -> Result<Reply> {
        retcd_core::check_name(&request.name)?;
        self.change(who, Admin::RoleAdd(request)).await
    }

    pub async fn log_in(&self, mut request: AuthenticateRequest) -> Result<Reply> {
        // Any stranger can wait here, and must not hold much. bcrypt reads no further anyway.
        retcd_core::check_name(&request.name).map_err(|_| Refusal::AuthFailed)?;
        request.password.truncate(request.password.ceil_char_boundary(PASSWORD_BYTES_MAX));
        request.password.shrink_to_fit();
        self.node.linearize().await?;
        loop {
            let hash = self.node.state().auth.password_hash(&request.name)?;
            let (checked, password) = (hash.clone(), request.password.clone());
            if !self.bcrypt.run(move || retcd_core::verify_password(&password, &checked)).await? {
                tracing::warn!(user = request.name, "invalid authentication was requested");
                return Err(Refusal::AuthFailed.into());
            }
            let simple_token = match self.access.tokens {
                Tokens::None => return Err(Refusal::AuthFailed.into()),
                Tokens::Simple => random_letters()?,
                Tokens::Signed(_) => String::new(),
            };
            let login = Login { name: request.name.clone(), password: String::new(), simple_token };
            let answer =
                self.node.propose(Change::Admin(Admin::Authenticate(login)), Caller::default()).await?;
            // If the password has changed meanwhile, nobody may get a token for the old one.
            let auth = Arc::clone(&self.node.state().auth);
            if auth.password_hash(&request.name)? == hash {
                return self.with_token(answer, request.name, auth.revision()).await;
            }
        }
    }

    pub async fn status(&self, who: &Credentials) -> Result<Reply> {
        let (header, auth, _) = self.read(who).await?;
        Ok(Reply::of(&AuthStatusResponse {
            header,
            enabled: auth.is_enabled(),
            auth_revision: auth.revision(),
        }))
    }

    pub async fn user(&self, who: &Credentials, request: AuthUserGetRequest) -> Result<Reply> {
        let (header, auth, user) = self.read(who).await?;
        if user.caller().name != request.name {
            auth.permit_admin(user.caller())?;
        }
        Ok(Reply::of(&AuthUserGetResponse { header, roles: auth.roles_of(&request.name)?.to_vec() }))
    }

    pub async fn users(&self, who: &Credentials) -> Result<Reply> {
        let (header, auth, user) = self.read(who).await?;
        auth.permit_admin(user.caller())?;
        Ok(Reply::of(&AuthUserListResponse { header, users: auth.user_names() }))
    }

    pub async fn role(&self, who: &Credentials, request: AuthRoleGetRequest) -> Result<Reply> {
        let (header, auth, user) = self.read(who).await?;
        if !auth.roles_of(user.caller().name).is_ok_and(|roles| roles.contains(&request.role)) {
            auth.permit_admin(user.caller())?;
        }
        Ok(Reply::of(&AuthRoleGetResponse { header, perm: auth.permissions_of(&request.role)? }))
    }

    pub async fn roles(&self, who: &Credentials) -> Result<Reply> {
        let (header, auth, user) = self.read(who).await?;
        auth.permit_admin(user.caller())?;
        Ok(Reply::of(&AuthRoleListResponse { header, roles: auth.role_names() }))
    }

    /// A simple token is in the answer already.
    async fn with_token(&self, answer: Vec<u8>, name: String, auth_revision: u64) -> Result<Reply> {
        let Tokens::Signed(jwt) = self.access.tokens.clone() else { return Ok(Reply::encoded(answer)) };
        let token = self.bcrypt.run(move || jwt.issue(&name, auth_revision, SystemTime::now())).await?;
        let token = token.map_err(|cause| Failure::new(Code::Unknown, cause))?;
        // Encoded messages merge by following each other.
        Ok(Reply::encoded([answer, AuthenticateResponse { header: None, token }.encode_to_vec()].concat()))
    }

    /// etcd logs these reads. A linearizable read gives the same answer, and 3.4 lacks one of the entries.
    async fn read(&self, who: &Credentials) -> Result<(Option<ResponseHeader>, Arc<Auth>, User)> {
        self.node.linearize().await?;
        let user = self.access.identify(who).await?;
        let state = self.node.state();
        Ok((Some(self.node.board.stamp().header(state.view.revision())), Arc::clone(&state.auth), user))
    }

    async fn hash(&self, who: &Credentials, password: &mut String, hashed: &mut String) -> Result<()> {
        if password.len() > PASSWORD_BYTES_MAX {
            return Err(Failure::new(Code::Unknown, "bcrypt: password length exceeds 72 bytes"));
        }
        // Apply has the last word, but a stranger should not get to spend this member's time.
        self.node.linearize().await?;
        self.access.require_root(who).await?;
        if !self.node.state().cluster.rules().logs_hashed_passwords() {
            tracing::warn!(
                "a password goes into the log in clear, as etcd 3.4 needs; --etcd-version=3.5 ends that"
            );
            hashed.clear();
            return Ok(());
        }
        let (password, cost, salt) = (std::mem::take(password), self.bcrypt_cost, random_bytes()?);
        *hashed = BASE64_STANDARD
            .encode(self.bcrypt.run(move || retcd_core::hash_password(&password, cost, salt)).await?);
        Ok(())
    }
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
        .map_err(|error| Failure::new(Code::Internal, format_args!("no randomness: {error}")))?;
    Ok(bytes)
}
