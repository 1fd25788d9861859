#ifndef TENSORLEND_CREDENTIALS_H_
#define TENSORLEND_CREDENTIALS_H_

#include <optional>
#include <string>

namespace tensorlend {

// How to reach a daemon at "host:port". A field that is not set is taken from
// the environment variable beside it.
struct Credentials {
  // $TENSORLEND_TOKEN_FILE's first line, or else $TENSORLEND_TOKEN.
  std::string token;
  // $TENSORLEND_TLS, as 1 or 0. By default, on unless the host is loopback and
  // none of the fields below is set.
  std::optional<bool> tls;
  // The authorities to trust, in a PEM file; by default, the system's.
  // $TENSORLEND_TLS_CA.
  std::string tls_ca;
  // This client's certificate and key, in PEM files. $TENSORLEND_CLIENT_CERT
  // and $TENSORLEND_CLIENT_KEY.
  std::string client_cert;
  std::string client_key;
  // The name that the daemon's certificate must have, if not the host's.
  // $TENSORLEND_TLS_SERVER_NAME.
  std::string tls_server_name;
};

}  // namespace tensorlend

#endif  // TENSORLEND_CREDENTIALS_H_
