#ifndef SERVER_SECURITY_OPTIONS_H_
#define SERVER_SECURITY_OPTIONS_H_

#include <string>

namespace normd::security {

// Paths; each is described in server/flags.cc.
struct Options {
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  std::string token_file;
};

}  // namespace normd::security

#endif  // SERVER_SECURITY_OPTIONS_H_
