//! The token by which a peer has this member confirm a request for a db. A token is random, is good for one
//! peer and one confirmation, and ends with its request.

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use parking_lot::Mutex;
use retcd_formats::MemberId;
use retcd_peer::healing::DbConfirmation;

const TOKEN_BYTES: usize = 32;

/// The token of the request that is under way, if there is one. A member fetches one db at a time.
#[derive(Clone, Default)]
pub struct DbRequestTokens(Arc<Mutex<Option<DbConfirmation>>>);

/// A token that can be confirmed until this is dropped.
pub(super) struct IssuedToken<'a> {
    tokens: &'a DbRequestTokens,
    pub text: String,
}

impl DbRequestTokens {
    pub(super) fn issue(&self, source: MemberId) -> Result<IssuedToken<'_>, String> {
        let mut random = [0; TOKEN_BYTES];
        getrandom::fill(&mut random).map_err(|error| format!("cannot make a random token: {error}"))?;
        let text = URL_SAFE_NO_PAD.encode(random);
        *self.0.lock() = Some(DbConfirmation { source, token: text.clone() });
        Ok(IssuedToken { tokens: self, text })
    }

    /// Returns whether this token was issued for this source, and uses it up if so.
    pub fn confirm(&self, asked: &DbConfirmation) -> bool {
        let is_asked = |issued: &mut DbConfirmation| {
            issued.source == asked.source
                && verify_slices_are_equal(issued.token.as_bytes(), asked.token.as_bytes()).is_ok()
        };
        self.0.lock().take_if(is_asked).is_some()
    }
}

impl Drop for IssuedToken<'_> {
    fn drop(&mut self) {
        *self.tokens.0.lock() = None;
    }
}

#[test]
fn a_token_is_confirmed_once_to_its_source_while_its_request_lasts() {
    let tokens = DbRequestTokens::default();
    let confirm = |source: u64, token: &str| {
        tokens.confirm(&DbConfirmation { source: MemberId(source), token: token.to_owned() })
    };
    assert!(!confirm(1, ""));

    let first = tokens.issue(MemberId(1)).unwrap();
    assert!(!confirm(2, &first.text));
    assert!(!confirm(1, &first.text[1..]));
    assert!(confirm(1, &first.text));
    assert!(!confirm(1, &first.text));
    let first_text = first.text.clone();
    drop(first);

    let second = tokens.issue(MemberId(1)).unwrap();
    assert!(!confirm(1, &first_text));
    let second_text = second.text.clone();
    drop(second);
    assert!(!confirm(1, &second_text));
}
