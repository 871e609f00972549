import java.io.*;
import java.net.*;
import java.nio.channels.*;
import java.nio.charset.StandardCharsets;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FsShell;
import org.apache.hadoop.util.ToolRunner;

/** Runs Hadoop's FsShell for each client of a socket. NUL parts the fields in both directions. */
public class ResidentShell {
  public static void main(String[] socket) throws Exception {
    var server = ServerSocketChannel.open(StandardProtocolFamily.UNIX);
    server.bind(UnixDomainSocketAddress.of(socket[0]));
    var log = System.err;
    Thread.currentThread().setUncaughtExceptionHandler((thread, error) -> error.printStackTrace(log));
    while (true) {
      try (var client = server.accept()) {
        var request = Channels.newInputStream(client).readAllBytes();
        var output = new ByteArrayOutputStream();
        var errors = new ByteArrayOutputStream();
        System.setOut(new PrintStream(output, true));
        System.setErr(new PrintStream(errors, true));
        var arguments = new String(request, StandardCharsets.UTF_8).split("\0");
        int status = ToolRunner.run(new Configuration(), new FsShell(), arguments);
        var answer = status + "\0" + output + "\0" + errors;
        Channels.newOutputStream(client).write(answer.getBytes(StandardCharsets.UTF_8));
      } catch (IOException clientWasKilled) {
        clientWasKilled.printStackTrace(log);
      }
    }
  }
}
